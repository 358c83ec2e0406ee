"""The ledger's decisions and results, as Pydantic AI's deferred tools have them."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic_ai import Conversation, DeferredToolRequests, DeferredToolResults, ToolDenied
from pydantic_ai.messages import ModelMessage, ToolReturnPart

from turnledger import CallConflict
from turnledger.extend import checked_text
from turnledger.integrations.pydantic_ai.load import View


def answered(given: DeferredToolResults | None, view: View) -> list[str]:
    """The open calls that a run with these results can go on from."""
    results = {_stored(id) for id in given.calls} if given else set()
    decided = {_stored(id) for id in given.approvals} if given else set()
    return [
        call.id
        for call in view.session.open_calls
        if call.id in results or (call.state != "started" and (call.approved or call.id in decided))
    ]


def merged(
    given: DeferredToolResults | None, conversation: Conversation, view: View
) -> DeferredToolResults | None:
    """The ledger's answer was recorded first, so it stands over the host's."""
    calls, own = {call.id: call for call in view.session.open_calls}, given or DeferredToolResults()
    if (own.calls or own.approvals) and not view.session.interrupted:
        raise CallConflict(
            f"Conversation {conversation.conversation_id} is no longer paused at these calls, so "
            "nothing was run. Start a new run with the user's next message."
        )
    results = {_stored(id): value for id, value in own.calls.items() if _stored(id) in calls}
    approvals = {_stored(id): value for id, value in own.approvals.items() if _stored(id) in calls}
    for id, call in calls.items():
        choice = approvals.get(id, False)
        if call.approved and id not in results and (not choice or isinstance(choice, ToolDenied)):
            approvals[id] = True
    return replace(own, calls=results, approvals=approvals) if results or approvals else None


def left(
    requests: DeferredToolRequests | None, later: Sequence[ModelMessage]
) -> DeferredToolRequests | None:
    """Those that the `later` messages do not answer."""
    parts = (part for message in later for part in message.parts)
    ids = {part.tool_call_id for part in parts if isinstance(part, ToolReturnPart)}
    done = DeferredToolResults(calls=dict.fromkeys(ids), approvals=dict.fromkeys(ids, False))
    return requests and requests.remaining(done)


def _stored(id: str) -> str:
    return checked_text(id, "call id")
