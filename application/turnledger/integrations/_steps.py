"""Steps of a batch that more than one adapter takes."""

from collections.abc import Collection, Sequence

from turnledger import Message, OpenCall
from turnledger.extend import Batch


def settle(batch: Batch, wanted: Sequence[int | Message], reason: str) -> list[int]:
    """Make `wanted` the live context, and return its versions. A number keeps a live message."""
    kept = [item for item in wanted if isinstance(item, int)]
    added = [item for item in wanted[len(kept) :] if isinstance(item, Message) and not item.version]
    live, staying = [message.version for message in batch.context()], set(kept)
    # Arranging lists the whole context, so it is left for a new order, or a copy of a message.
    if len(kept) + len(added) < len(wanted) or kept != [v for v in live if v in staying]:
        return batch.arrange(wanted, reason=reason)
    batch.retract(set(live) - staying, reason=reason)
    return kept + batch.adopt(added)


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
