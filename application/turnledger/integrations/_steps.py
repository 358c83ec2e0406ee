"""Steps of a batch that more than one adapter takes."""

from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile

from turnledger import Message, OpenCall
from turnledger.extend import Batch


def settle(batch: Batch, wanted: Sequence[int | Message], reason: str) -> list[int]:
    """Make `wanted` the live context, and return its versions. A number is a stored message."""
    end = max((n for n, item in enumerate(wanted, 1) if isinstance(item, int)), default=0)
    placed = [item if isinstance(item, int) else batch.stage(item) for item in wanted[:end]]
    if placed != [message.version for message in batch.context()]:
        batch.place(placed, reason=reason)
    return placed + adopt(batch, [item for item in wanted[end:] if isinstance(item, Message)])


def adopt(batch: Batch, messages: Sequence[Message]) -> list[int]:
    end_waits(batch, messages)
    return batch.adopt(messages)


def end_waits(batch: Batch, messages: Iterable[Message]) -> None:
    """A host reports a result, or a rejection, only once the decision has been made there."""
    same_turn = takewhile(lambda message: message.role != "user", messages)
    if answered := {message.result.call_id for message in same_turn if message.result}:
        for call in first_of_each_id(batch.open_calls):
            if call.state == "waiting" and call.id in answered:
                batch.end_wait(call.id)


def start(batch: Batch, call: OpenCall, lease: float) -> None:
    """The host is about to run the tool whatever the ledger says, so nothing is refused."""
    if call.state == "started":
        return batch.renew_lease(call.id, lease=lease)
    if call.state == "waiting":
        batch.decide(call.id, approved=True, reason="The host ran it.")
    return batch.start_call(call.id, lease=lease)


def first_of_each_id(calls: Collection[OpenCall]) -> list[OpenCall]:
    """A host may repeat an id within a response, and an id means the first call that has it."""
    return list({call.id: call for call in reversed(list(calls))}.values())[::-1]
