"""What is written into a released store. Add a story for each new event type, and change none."""

from released.stories import (
    adapters,
    erasures,
    graphs,
    imports,
    memory,
    model_calls,
    retention,
    sessions,
    summaries,
    turns,
    work,
)

STORIES = (
    sessions.support,
    sessions.open_calls,
    sessions.every_block,
    sessions.foreign_histories,
    sessions.another_tenant,
    turns.answered_and_cleared,
    model_calls.guarded,
    model_calls.handed_off,
    model_calls.hosted,
    memory.notes_and_handoff,
    work.one_finished,
    work.one_under_way,
    adapters.openai_agents,
    adapters.pydantic_ai,
    adapters.langgraph,
    adapters.langgraph_subgraph,
    adapters.langgraph_paused,
    graphs.denied_and_pruned,
    graphs.encrypted,
    imports.every_format,
    erasures.by_each_selector,
    erasures.through_a_copy,
    retention.preserved_and_swept,
    summaries.restored,  # It stays last.
)
