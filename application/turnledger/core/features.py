"""The seam through which the core calls memory, Work and a team's own features alike."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from inspect import iscoroutine
from typing import Literal, NoReturn, TypeAlias, TypeVar

from msgspec.structs import replace
from sqlalchemy import Connection

from turnledger.core.aggregates import Command, following, state_for
from turnledger.core.commit import Stream
from turnledger.core.steps import Steps
from turnledger_domain.briefing import Briefing, Line, Place, fitted
from turnledger_domain.captions import Caption, Link
from turnledger_domain.errors import (
    AggregateNotFound,
    InvalidArgument,
    LedgerError,
    SessionQuarantined,
)
from turnledger_domain.events import Event, Recorded, Source
from turnledger_domain.extractions import Extractor
from turnledger_domain.folds import Aggregate, Fold, Receipt
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session
from turnledger_domain.tokens import TokenCounter, estimate_tokens, fair_shares, shorten
from turnledger_domain.values import clean_text
from turnledger_infrastructure.logs import log
from turnledger_projections.projection import Projection

A = TypeVar("A", bound=Aggregate)
F = TypeVar("F", bound=Fold)
T = TypeVar("T")

Occasion: TypeAlias = Literal["compaction", "handoff", "briefing"]
Purpose: TypeAlias = Literal["summary", "extraction"]

_DAMAGED = "This is missing, because its record is damaged. Do not assume that there was none."


class Feature:
    """Subclass it, override what you need, and pass an instance in `Ledger(features=[...])`.

    One instance serves every tenant and thread, so it keeps no state of its own.

    Its `events` and `projections` are registered when the ledger opens. Every process that opens
    the store needs it: one without it carries none of its text, runs none of its hooks and finds
    none of its facts. A handoff's successor starts with none of its events, so keep lasting state
    in an aggregate, named by one of the `kept_labels`.
    """

    events: Sequence[type[Event]] = ()
    projections: Sequence[Projection] = ()
    kept_labels: Sequence[str] = ()
    """Labels that a successor keeps even if its predecessor is erased, so they hold only ids."""
    heading = ""
    """Shown above the text that it carries. The class's name will do."""
    _names_every_source = False

    def carry(self, session: "FeatureSession", budget: int) -> str | list[Line] | None:
        """Text of up to `budget` tokens, to survive a compaction or a handoff word for word.

        It is erased with anything that was read through `session`, and with the sources of a
        `Briefing`. It may be asked for several times, so it writes nothing.

        `session.occasion` is "compaction", "handoff" or "briefing". Features share the budget, so
        one whose text is over its share is asked again with less, and then cut.

        An uncaught error from `session.aggregate` is logged, and stops nothing. Any other error
        goes to the caller, and nothing is compacted or handed off.
        """
        return None

    def before_compaction(
        self, session: "FeatureSession", extractor: Extractor | None
    ) -> Steps[None] | None:
        """Record what should outlast the messages. To call a model, yield an `Outside`.

        Write with `session.execute`, and call out as in `answer = yield Outside("The grader",
        function)`. The function may be async if the ledger is. If this raises, nothing is
        compacted.
        """
        return None

    def part_of(self, labels: Mapping[str, str]) -> tuple[str, str] | None:
        """The kind and id of what a session that began with these labels is a part of.

        Erasing that whole erases the session too. A session's own kind is `session`.

        A session whose first event has been erased is no longer known to be a part.
        """
        return None

    def _behind(
        self, session: "FeatureSession", injection: int
    ) -> list[tuple[Message, Place]] | None:
        """What survives of all that an erased injection told, if this feature wrote it."""
        return None

    def caption(self, event: Recorded) -> str | None:
        """One of its events in words, for `turnledger events` and the viewer.

        Return a `Caption` to make links of some of them.
        """
        return None


class FeatureSession:
    """What a feature may do with a session. It notes what is read, so that erasure can follow."""

    def __init__(
        self,
        stream: Stream[Session],
        features: "Features",
        occasion: Occasion = "compaction",
        count: TokenCounter = estimate_tokens,
        *,
        writable: bool = True,
    ) -> None:
        self.occasion, self.count = occasion, count
        self._stream, self._features = stream, features
        self._sources: list[Source] = []
        self._writable, self._queried = writable, False
        self._unreadable: LedgerError | None = None

    @property
    def id(self) -> str:
        return self._stream.id.id

    @property
    def tenant(self) -> str:
        return self._stream.id.tenant

    @property
    def user(self) -> str | None:
        return self._stream.state.user

    @property
    def labels(self) -> dict[str, str]:
        return dict(self._stream.state.labels)

    def context(self) -> list[Message]:
        """The live messages."""
        messages = list(self._stream.state.live.values())
        self._sources.append(Source.of(*(message.version for message in messages)))
        return messages

    def state(self, fold: type[F]) -> F:
        """A fold over the session's events."""
        state = (followed := following(self._stream, fold)).state()
        self._sources.append(Source.of(*followed.versions))
        return state

    def aggregate(self, aggregate: type[A], id: str) -> A:
        """Its state now. Anyone can set a label, so another user's is `AggregateNotFound`."""
        try:
            state, source = state_for(self._stream.scope, aggregate, id, self.user)
        except (AggregateNotFound, SessionQuarantined) as error:
            self._unreadable = error
            raise
        self._sources.append(source)
        return state

    def query(self, projection: Projection, read: Callable[[Connection], T]) -> T:
        """Read one of its views. Rows name no source, so carry their text as a `Briefing`.

        The view holds every tenant's rows, so filter by this session's `tenant` and `user`.
        """
        runner, self._queried = self._stream.scope.runner, True
        return runner.query(runner.named(projection.name), read)

    def execute(self, fold: type[F], command: Command[F], *, key: str | None = None) -> Receipt:
        """Commit a command's events to the session."""
        if not self._writable:
            raise InvalidArgument(
                "carry may be called several times, so it cannot write. Record events in "
                "before_compaction."
            )
        return following(self._stream, fold).execute(command, key)


class Features:
    """A ledger's features. `report_usage` records what a summarizer or an extractor was paid."""

    def __init__(
        self,
        features: Iterable[Feature],
        report_usage: Callable[[Stream[Session], Purpose, object], None],
    ) -> None:
        self._features, self.report_usage = list(features), report_usage

    @property
    def kept_labels(self) -> list[str]:
        return [name for feature in self._features for name in feature.kept_labels]

    def part_of(self, labels: Mapping[str, str]) -> list[tuple[str, str]]:
        return list(filter(None, (feature.part_of(labels) for feature in self._features)))

    def without(self, kind: type[Feature]) -> "Features":
        return Features((f for f in self._features if not isinstance(f, kind)), self.report_usage)

    def caption(self, event: Recorded) -> str | None:
        owners = (f for f in self._features if type(event.data) in f.events)
        return next(filter(None, (_caption(feature, event) for feature in owners)), None)

    def before_compaction(
        self, stream: Stream[Session], extractor: Extractor | None
    ) -> Steps[None]:
        for feature in self._features:
            steps = feature.before_compaction(FeatureSession(stream, self), extractor)
            if isinstance(steps, Generator):
                yield from steps
            elif steps is not None:
                _refuse(feature, "before_compaction", steps, "nothing, or yields `Outside` calls")

    def carried(
        self, stream: Stream[Session], occasion: Occasion, budget: int, count: TokenCounter
    ) -> list[Line]:
        """Texts share `budget`, and come before lines that are left for the composer to fit."""

        def ask(feature: Feature, tokens: int) -> Briefing | list[Line]:
            session = FeatureSession(stream, self, occasion, count, writable=False)
            answer = _carry(feature, session, tokens) or ""
            if isinstance(answer, list) and all(isinstance(line, Line) for line in answer):
                return answer
            if not isinstance(answer, str):
                _refuse(feature, "carry", answer, "text, a Briefing or None")
            sources = _sources_of(feature, answer, session)
            named = (replace(s, stream=s.stream or stream.id.name) for s in sources)
            return Briefing(clean_text(str(answer)), named)

        answers = [(feature, ask(feature, budget)) for feature in self._features]
        texts = [(feature, text) for feature, text in answers if isinstance(text, Briefing)]
        shares = fair_shares([count(text) if text else 0 for _, text in texts], budget)
        lines = []
        for (feature, text), share in zip(texts, shares, strict=True):
            if share < budget and text and count(text) > share:
                again = ask(feature, share)
                text = again if isinstance(again, Briefing) else text
            if text and count(text) > share:
                text = Briefing(shorten(text, share, count), text.sources)
            lines += fitted(feature.heading or type(feature).__name__, text)
        return lines + [line for _, more in answers if isinstance(more, list) for line in more]

    def behind(self, stream: Stream[Session], injection: int) -> list[tuple[Message, Place]]:
        return next(filter(None, self._behind(stream, injection)), [])

    def wrote(self, stream: Stream[Session], injection: int) -> bool:
        return any(found is not None for found in self._behind(stream, injection))

    def _behind(
        self, stream: Stream[Session], injection: int
    ) -> Iterable[list[tuple[Message, Place]] | None]:
        session = FeatureSession(stream, self, writable=False)
        return (feature._behind(session, injection) for feature in self._features)


def _carry(feature: Feature, session: FeatureSession, budget: int) -> str | list[Line] | None:
    """Anyone can label a session with an aggregate's id, so a bad one must not stop compaction."""
    try:
        return feature.carry(session, budget)
    except (AggregateNotFound, SessionQuarantined) as error:
        if error is not session._unreadable:
            raise
        name = type(feature).__name__
        log.warning("aggregate_unreadable", feature=name, detail=f"{name} carries nothing. {error}")
        return Briefing(_DAMAGED) if isinstance(error, SessionQuarantined) else None


def _sources_of(feature: Feature, text: str, session: FeatureSession) -> list[Source]:
    if isinstance(text, Briefing):
        return [*text.sources, *([] if feature._names_every_source else session._sources)]
    if text and session._queried:
        raise InvalidArgument(
            f"{type(feature).__name__}.carry read a view and returned plain text, which erasure "
            "could not follow. Return Briefing(text, sources), naming the events that it quotes."
        )
    return session._sources


def _caption(feature: Feature, event: Recorded) -> str | None:
    """An audit must show the event whatever is wrong with the words for it."""
    try:
        caption = feature.caption(event)
        if not isinstance(caption, str | None):
            _refuse(feature, "caption", caption, "text or None")
    except Exception as error:
        # The exception's own text may quote the event.
        name, kind = type(feature).__name__, type(error).__name__
        detail = f"{name}.caption gave no text for {event.type} ({kind}), so its fields are shown."
        log.warning("caption_failed", feature=name, error=kind, detail=detail)
        return None
    return Caption(
        *(
            replace(part, text=clean_text(part.text))
            if isinstance(part, Link)
            else clean_text(part)
            for part in Caption(caption).parts
        )
    )


def _refuse(feature: Feature, hook: str, returned: object, wanted: str) -> NoReturn:
    name = f"{type(feature).__name__}.{hook}"
    if iscoroutine(returned):
        returned.close()
    raise InvalidArgument(f"{name} returned {type(returned).__name__}. It returns {wanted}.")
