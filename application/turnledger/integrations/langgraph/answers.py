"""Gives a graph the results that the ledger has and its state lacks."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple
from uuid import uuid4

import msgspec
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import get_checkpoint_id
from langgraph.constants import END, START
from langgraph.graph import StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from turnledger.extend import Batch
from turnledger.integrations.langgraph import live_context
from turnledger.integrations.langgraph.events import Wrote
from turnledger.integrations.langgraph.live_context import open_exchange, with_writes
from turnledger.integrations.langgraph.messages import restore
from turnledger.integrations.langgraph.references import Intake
from turnledger.integrations.langgraph.thread import THE_CALLER, Step, Thread


class Given(NamedTuple):
    """`calls` are those whose results a state now has.

    `settled` has each checkpoint that is left with no open call, and the update that it was given.
    """

    calls: set[str]
    settled: dict[str, list[BaseMessage]]


def give(batch: Batch, intake: Intake, channel: str, *, opening: bool) -> Given:
    """They are stored as a `Command`'s update is, so the graph's own reducer takes them in."""
    thread, given = intake.thread, Given(set(), {})
    outside, writes = live_context.outside_results(batch), list[Wrote]()
    for step in thread.under_way()[: 1 if opening else None] if outside else ():
        if not step.checkpoint:
            continue
        # New input discards what the unfinished step's tasks have written.
        history = _history(thread, step, with_tasks=not opening)
        new = _lacking(batch, history, outside, opening=opening)
        said = thread.versions(step.checkpoint.conversation)
        # With no reducer, nodes return the whole list, and so must this.
        before = thread.step(step.checkpoint.namespace, step.checkpoint.parent).updates
        restates = len(said) > 1 and any(thread.versions(w.said) == said for w in before)
        whole = [*history, *new]
        if new:
            writes.append(_write(intake, step, channel, whole if restates else new))
        exchange = open_exchange(said, intake.message)
        results = (intake.message(v).result for v in whole if outside.get(v) in exchange)
        given.calls.update(answered := {result.call_id for result in results if result})
        if answered and not open_exchange(whole, intake.message):
            update = whole if restates else whole[len(said) :]
            given.settled[step.checkpoint.id] = [
                restore(intake.message(v), intake.id_of(v), intake.serde) for v in update
            ]
    batch.record(*intake.lists, *writes)
    return given


def _history(thread: Thread, step: Step, *, with_tasks: bool) -> list[int]:
    said = thread.versions(step.checkpoint.conversation) if step.checkpoint else []
    writes = [wrote for wrote in step.updates if with_tasks or wrote.task == THE_CALLER]
    return with_writes(said, writes, thread, thread.id_of)


def _lacking(
    batch: Batch, history: list[int], outside: dict[int, int], *, opening: bool
) -> list[int]:
    thread, known = batch.state(Thread), set(history)
    if opening and any(version not in known for version in outside):
        # The response may be that of a subgraph, which new input leaves unfinished.
        own = set(live_context.own_context(batch))
        own |= {version for version, call in outside.items() if call not in thread.aside}
        return [m.version for m in batch.context() if m.version in own - known]
    exchange = open_exchange(history, thread.messages.__getitem__)
    return [v for v, call in outside.items() if v not in known and call in exchange]


def _write(intake: Intake, step: Step, channel: str, versions: list[int]) -> Wrote:
    checkpoint, span = step.checkpoint, intake.span(versions)
    assert checkpoint
    taken = (index for task, index in step.writes if task == THE_CALLER)
    index = max([-1, *taken]) + 1
    ids = {version: str(uuid4()) for version in versions if not intake.id_of(version)}
    intake.ids |= ids
    write = index, channel, {"$messages": msgspec.to_builtins(span)}
    return Wrote(checkpoint.id, THE_CALLER, [write], checkpoint.namespace, said=span, ids=ids)


def tool_steps(
    graph: Pregel[Any, Any, Any, Any], state: StateSnapshot, settled: Collection[str]
) -> Iterator[tuple[RunnableConfig, str]]:
    """Each graph that has nothing left for its tool node to do, and the name of that node."""
    inner = [(t.name, t.state) for t in state.tasks if isinstance(t.state, StateSnapshot)]
    subgraphs = dict(graph.get_subgraphs()) if inner else {}
    for name, theirs in inner:
        if isinstance(subgraph := subgraphs.get(name), Pregel):
            yield from tool_steps(subgraph, theirs, settled)
    pending = {task.name for task in state.tasks}
    # An update in the node's place would discard what its finished tasks have written.
    is_untouched = not inner and all(task.result is None for task in state.tasks)
    if is_untouched and len(pending) == 1 and get_checkpoint_id(state.config) in settled:
        tools = [name for name, node in graph.nodes.items() if isinstance(node.bound, ToolNode)]
        # A node that asks for approval may stand before the one that runs the tools.
        own = [name for name in pending if not tools and _only_leads_back(graph, name)]
        if node := _only(list(pending.intersection(tools)) or tools or own):
            yield state.config, node


def has_a_tool_node(graph: Pregel[Any, Any, Any, Any]) -> bool:
    graphs = [graph, *(inner for _, inner in graph.get_subgraphs(recurse=True))]
    nodes = (node for each in graphs if isinstance(each, Pregel) for node in each.nodes.values())
    return any(isinstance(node.bound, ToolNode) for node in nodes)


def _only_leads_back(graph: Pregel[Any, Any, Any, Any], node: str) -> bool:
    """Whether it goes on only to nodes that always come before it, as a model's does.

    Any other might be the one that runs the tools, with this one only asking for approval.
    """
    if not isinstance(builder := getattr(graph, "builder", None), StateGraph):
        return False

    def after(name: str) -> set[str]:
        found = {end for start, end in builder.edges if start == name}
        found |= {end for starts, end in builder.waiting_edges if name in starts}
        found |= set(builder.nodes[name].ends or () if name in builder.nodes else ())
        for branch in builder.branches.get(name, {}).values():
            found |= set(branch.ends.values() if branch.ends else builder.nodes)
        return found

    def is_reached(without: str) -> bool:
        seen, edge = {without, END}, {START}
        while edge and node not in edge:
            seen |= edge
            # A node with no edges may send the graph anywhere with a `Command`.
            edge = {end for name in edge for end in after(name) or builder.nodes} - seen
        return bool(edge)

    return is_reached(END) and not any(map(is_reached, after(node) - {END}))


def _only(names: Sequence[str]) -> str | None:
    return names[0] if len(names) == 1 else None
