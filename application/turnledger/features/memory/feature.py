"""Memory, as the core meets it."""

from collections.abc import Sequence
from functools import cached_property

from turnledger.core.features import Feature, FeatureSession
from turnledger.core.steps import Steps
from turnledger.features.memory import bridge, captions, carry
from turnledger_domain.briefing import Line, Place
from turnledger_domain.events import Recorded
from turnledger_domain.extractions import Extractor
from turnledger_domain.memory.events import EVENTS
from turnledger_domain.messages import Message
from turnledger_projections.knowledge import KnowledgeView
from turnledger_projections.projection import Projection


class Memory(Feature):
    events = EVENTS

    @cached_property
    def projections(self) -> Sequence[Projection]:  # type: ignore[override]
        return [KnowledgeView._declared()]

    def carry(self, session: FeatureSession, budget: int) -> list[Line] | None:
        """A handoff and a briefing are memory's own, and rank these lines among their others."""
        return carry.for_compaction(session._stream) if session.occasion == "compaction" else None

    def _behind(
        self, session: FeatureSession, injection: int
    ) -> list[tuple[Message, Place]] | None:
        return carry.behind_briefing(session._stream, injection)

    def before_compaction(
        self, session: FeatureSession, extractor: Extractor | None
    ) -> Steps[None]:
        return bridge.extract_before(session._stream, session._features, "compaction", extractor)

    def caption(self, event: Recorded) -> str | None:
        return captions.caption(event.data)
