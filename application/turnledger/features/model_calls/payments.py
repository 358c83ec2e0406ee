"""Records what a model call cost, whatever has become of its session since the call began."""

from dataclasses import replace as rescoped
from hashlib import sha256
from secrets import token_hex
from typing import Literal

from msgspec.structs import replace

from turnledger.core.commit import Stream
from turnledger_domain.charges import Charge
from turnledger_domain.errors import SessionErased
from turnledger_domain.events import Recorded
from turnledger_domain.folds import Aggregate
from turnledger_domain.model_calls.events import ModelCallEnded, UsageReported
from turnledger_domain.session import billing
from turnledger_domain.session.aggregate import Session
from turnledger_domain.streams import StreamId
from turnledger_domain.summaries.request import Summary


class _LateCharge(Aggregate):
    """The cost of one call that outlasted its session. It names no session, user or actor."""

    kind = "turnledger.charge"

    def apply(self, event: Recorded) -> None:
        pass


def report_usage(
    stream: Stream[Session], purpose: Literal["summary", "extraction"], answer: object
) -> None:
    if isinstance(answer, Summary) and answer.usage:
        pay(stream, UsageReported(purpose, answer.usage, answer.model, answer.provider))


def pay(stream: Stream[Session], cost: ModelCallEnded | UsageReported) -> None:
    """`cost` holds no text, so even an archived session takes it. An erased one still raises."""
    try:
        stream.commit(lambda _: [cost])
    except SessionErased:
        _pay_apart(stream, cost)
        raise


def _pay_apart(erased: Stream[Session], cost: ModelCallEnded | UsageReported) -> None:
    scope = rescoped(erased.scope, user=None, actor=None)
    end = scope.head(erased.id)
    history = (event for _, event in scope.log.reader.backward(erased.id, end))
    [charge] = billing.verdicts([cost], lambda: history)
    if not (isinstance(charge, Charge) and charge.usage.total):
        return
    id, cost = token_hex(16), replace(cost, model=charge.model)
    if isinstance(cost, ModelCallEnded):  # An attempt that is ended again finds its id taken.
        id = sha256(b"%b%d" % (end.hash, cost.number)).hexdigest()[:32]
        cost = ModelCallEnded(cost.number, cost.outcome, cost.usage, cost.model)
    Stream(scope, StreamId(scope.tenant, _LateCharge.kind, id), _LateCharge, None).start([cost])
