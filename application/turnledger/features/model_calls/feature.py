"""Recorded model calls, as the core meets them."""

from turnledger.core.features import Feature
from turnledger_domain.captions import Caption, Link
from turnledger_domain.events import Recorded
from turnledger_domain.messages import Usage
from turnledger_domain.model_calls.events import (
    EVENTS,
    ModelCalled,
    ModelCallEnded,
    ParameterStored,
    ReplyKept,
    UsageReported,
)

_ENDINGS = {
    "replied": " was answered",
    "cut_off": " was cut off",
    "empty": " got an empty reply",
    "overflow": " overflowed the window",
    "failed": " failed",
    "invalid": " got a reply that could not be stored",
    "conflict": " got a reply after the session had moved on",
    "abandoned": " was abandoned",
    None: " ended",
}


class ModelCalls(Feature):
    events = EVENTS

    def caption(self, event: Recorded) -> str | None:
        match data := event.data:
            case ModelCalled():
                model = data.params.get("model")
                to = f" to {model}" if isinstance(model, str) else ""
                return Caption(
                    _call(data.number), " was sent", to, data.format and f" as {data.format}"
                )
            case ModelCallEnded():
                return Caption(_call(data.number), _ENDINGS[data.outcome], _spent(data.usage))
            case ReplyKept():
                return Caption(_call(data.number), " had a reply that was used and not appended")
            case ParameterStored():
                return f"stored a part of the next requests: {data.name}"
            case UsageReported():
                by = f" by {data.model}" if data.model else ""
                return f"the {data.purpose}{by} was paid for{_spent(data.usage)}"
        return None


def _call(number: int) -> Link:
    return Link(f"model call {number}", call=number)


def _spent(usage: Usage | None) -> str:
    if usage is None:
        return ""
    return f": {usage.total - usage.output_tokens:,} tokens in, {usage.output_tokens:,} out"
