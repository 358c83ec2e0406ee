"""Recorded model calls, as the core meets them."""

from turnledger.core.features import Feature
from turnledger_domain.events import Recorded
from turnledger_domain.model_calls.events import (
    EVENTS,
    ModelCalled,
    ModelCallEnded,
    ParameterStored,
)


class ModelCalls(Feature):
    events = EVENTS

    def caption(self, event: Recorded) -> str | None:
        match data := event.data:
            case ModelCalled():
                return f"attempt {data.number} {data.format} {data.params.get('model', '')}"
            case ModelCallEnded():
                return f"attempt {data.number} {data.outcome or 'erased'}"
            case ParameterStored():
                return data.name
        return None
