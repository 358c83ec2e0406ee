"""Brings a session level with a run that has not been saved yet."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_ai.messages import ModelMessage
from pydantic_ai.models import ModelRequestContext
from pydantic_core import to_jsonable_python

from turnledger.extend import Batch
from turnledger.integrations.pydantic_ai import pieces
from turnledger.integrations.pydantic_ai.messages import to_message
from turnledger.integrations.pydantic_ai.reading import View


def drop_other_runs(view: View, batch: Batch, history: Sequence[ModelMessage]) -> None:
    """What an unsaved run left is not this one's context. A call that it started stays unknown."""
    if unsaved := view.unsaved:
        given = {pieces.key_of(piece) for m in history for piece in pieces.split(m)[1]}
        left = [message.version for message in unsaved if view.key_of(message) not in given]
        batch.retract(left, reason="Its run was never saved.")


def catch_up(view: View, batch: Batch, messages: Sequence[ModelMessage], run_id: object) -> None:
    """Add what follows the last piece that the session has. Earlier ones may have been trimmed."""
    known, new = {view.key_of(message) for message in view.live.values()}, []
    for envelope, piece in _newest_first(messages):
        if pieces.key_of(piece) in known:
            break
        new.append((envelope, piece))
    else:
        new = [(e, piece) for e, piece in new if not known or e.get("run_id") == run_id]
    batch.adopt(to_message(envelope, piece) for envelope, piece in reversed(new))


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
