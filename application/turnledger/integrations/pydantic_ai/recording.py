"""Brings a session level with a run that has not been saved yet."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_ai.messages import ModelMessage
from pydantic_ai.models import ModelRequestContext
from pydantic_core import to_jsonable_python

from turnledger.extend import Batch
from turnledger.integrations._steps import settle
from turnledger.integrations.pydantic_ai import pieces
from turnledger.integrations.pydantic_ai.messages import FORMAT
from turnledger.integrations.pydantic_ai.reading import View
from turnledger.integrations.pydantic_ai.saving import stored_once


def drop_other_runs(view: View, batch: Batch, history: Sequence[ModelMessage]) -> None:
    """What an unsaved run left is not this one's context. A call that it started stays unknown."""
    if unsaved := view.unsaved:
        given = {pieces.key_of(piece) for m in history for piece in pieces.split(m)[1]}
        left = [message.version for message in unsaved if view.key_of(message) not in given]
        batch.retract(left, reason="Its run was never saved.")


def catch_up(view: View, batch: Batch, messages: Sequence[ModelMessage], run_id: object) -> None:
    """Go on from the last piece that the session has. Earlier ones may have been trimmed."""
    live, new, end = list(view.live), [], 0
    places = {view.key_of(message): n for n, message in enumerate(view.live.values(), 1)}
    for envelope, piece in _newest_first(messages):
        if end := places.get(pieces.key_of(piece), 0):
            break
        new.append((envelope, piece))
    else:
        new = [(e, piece) for e, piece in new if not live or e.get("run_id") == run_id]
    # Anything unsaved after that piece is from a run that overlaps this one.
    others = {m.version for m in view.unsaved if m.origin == FORMAT}.intersection(live[end:])
    kept = [version for version in live if version not in others]
    settle(batch, [*kept, *stored_once(view, new[::-1])], "Another run took its turn.")


def request_of(context: ModelRequestContext) -> dict[str, Any]:
    parameters = context.model_request_parameters
    tools = [
        {"name": t.name, "description": t.description, "parameters": t.parameters_json_schema}
        for t in (*parameters.function_tools, *parameters.output_tools)
    ]
    return {
        **to_jsonable_python(context.model_settings or {}, fallback=lambda v: type(v).__name__),
        "model": context.model.model_name,
        "instructions": "\n\n".join(p.content for p in parameters.instruction_parts or ()) or None,
        "tools": tools,
        "input": [piece for message in context.messages for piece in pieces.split(message)[1]],
    }


def _newest_first(messages: Sequence[ModelMessage]) -> Iterator[tuple[pieces.Json, pieces.Json]]:
    for message in reversed(messages):
        envelope, own = pieces.split(message)
        yield from ((envelope, piece) for piece in reversed(own))
