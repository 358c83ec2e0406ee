"""Gives an owner to a session that a run began before any save had named its scope."""

from contextlib import suppress
from typing import Any

from turnledger import Erased, Ledger, ModelCall, Recorded, SessionHandle
from turnledger.extend import Appended, Batch, CallStarted
from turnledger.integrations._link import Link
from turnledger.integrations._steps import start
from turnledger.integrations.pydantic_ai.events import DeletionBegun
from turnledger.integrations.pydantic_ai.messages import FORMAT
from turnledger.integrations.pydantic_ai.reading import View
from turnledger.integrations.pydantic_ai.saving import require_revision


def record_again(link: Link, user: str) -> None:
    """A session's user never changes, and erasing a user must reach all that is theirs."""
    ledger, id = link.ledger, link.id

    def claim(session: SessionHandle, batch: Batch) -> None:
        # From here a rival's save is refused, where it would be acknowledged and then erased.
        require_revision(View(session), id, None)
        batch.record(DeletionBegun())

    link.write(claim)
    events, labels = ledger.events(session_id=id), ledger.session(id).labels
    calls = {call.version: call for call in ledger.calls(id)}
    requests = _requests(ledger, id, list(calls.values()))
    ledger.erase(session_id=id, reason="It is recorded again, with its owner.")

    def build(_: SessionHandle, batch: Batch) -> None:
        batch.label(labels)
        moved: dict[int, int] = {}
        for event in events:
            if event.version in requests:
                _call(batch, calls[event.version], requests[event.version])
            else:
                _step(batch, event, moved)

    link.write(build, user=user)


def _requests(ledger: Ledger, id: str, calls: list[ModelCall]) -> dict[int, dict[str, Any]]:
    requests = {}
    for call in calls:
        with suppress(Erased):
            if call.number:
                requests[call.version] = ledger.request(id, call.number)
    return requests


def _step(batch: Batch, event: Recorded, moved: dict[int, int]) -> None:
    if isinstance(data := event.data, Appended):
        (moved[event.version],) = batch.adopt([data.message])
    elif isinstance(data, CallStarted):
        version, index = data.call
        (caller,) = (m for m in batch.context() if m.version == moved[version])
        for call in batch.open_calls:
            if (call.version, call.id) == (caller.version, caller.tool_calls[index].id):
                start(batch, call, lease=0)


def _call(batch: Batch, call: ModelCall, request: dict[str, Any]) -> None:
    number = batch.begin_model_call(FORMAT, request)
    if call.outcome in ("replied", "cut_off", "empty", "failed"):
        batch.end_model_call(
            number,
            outcome=call.outcome,
            usage=call.usage,
            model=call.model,
            response_id=call.response_id,
            stop_reason=call.stop_reason,
            failure=call.failure,
        )
