"""Runs the bridge on request, before a compaction, and at a session's end."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from turnledger.core.aggregates import following
from turnledger.core.commit import Stream
from turnledger.core.compaction import require_extractor
from turnledger.core.features import Features
from turnledger.core.steps import Outside, Steps
from turnledger.features.memory.knowledge import new_id, reachable
from turnledger_domain.errors import InvalidArgument, WritebackMissing
from turnledger_domain.events import Event
from turnledger_domain.extractions import ExtractionRequest, Extractor
from turnledger_domain.folds import Receipt
from turnledger_domain.memory.events import Bridged, Extracted, Trigger
from turnledger_domain.memory.knowledge import Remembered
from turnledger_domain.memory.notebook import Notebook
from turnledger_domain.memory.remembering import identified, proposed
from turnledger_domain.messages import Message
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import message_of
from turnledger_domain.summaries import SummaryRequest, pieces
from turnledger_domain.values import checked_choices, checked_text
from turnledger_infrastructure.logs import log

if TYPE_CHECKING:
    from turnledger.features.memory.extractor_schema import Item


class Findings(NamedTuple):
    """What was found in the messages up to version `until`, which is 0 if none were read."""

    until: int = 0
    items: tuple[Remembered | Extracted, ...] = ()

    def events(self, stream: Stream[Session]) -> list[Event]:
        """Without what another extractor has covered, or an erasure has reached, meanwhile."""
        read = following(stream, Notebook).state().extracted_until
        reader = stream.scope.log.reader
        cited = ((item, item.sources()[0].versions[0][0]) for item in self.items)
        items = [item for item, at in cited if at > read and not reader.at(stream.id, at).erased]
        knowledge = [item for item in items if isinstance(item, Remembered)]
        known = reachable(stream, []) if knowledge else []
        progress = (item for item in items if isinstance(item, Extracted))
        return [*identified(knowledge, stream.state.user, known, new_id), *progress]


def extract(
    stream: Stream[Session], features: Features, extractor: Extractor | None
) -> Steps[Findings]:
    """Nothing is read while calls are open. The next extraction takes that in too."""
    if extractor is None or stream.state.exchange.open:
        return Findings()
    from turnledger.features.memory.extractor_schema import valid_items

    until, unread = stream.version, tuple(_unread(stream))
    if not unread:
        return Findings()
    window = getattr(extractor, "window", None)
    whole = SummaryRequest(stream.id.id, unread, None, 0)
    found: list[Remembered | Extracted] = []
    for messages in pieces(whole, max(window // 2 - 400, 100)) if window else [unread]:
        request = ExtractionRequest(stream.id.id, messages)
        answer = yield Outside("The extractor", partial(extractor, request))
        features.report_usage(stream, "extraction", answer)
        items, given = valid_items(answer)
        shown = {message.version: message for message in messages}
        kept = [event for item in items if (event := _event(item, shown, until))]
        if len(kept) < given:
            log.warning("items_dropped", session=stream.id.id, dropped=given - len(kept))
        found += kept
    return Findings(until, tuple(found))


def _unread(stream: Stream[Session]) -> Iterator[Message]:
    first = following(stream, Notebook).state().extracted_until + 1
    assert stream.head is not None
    for event in stream.scope.log.reader.forward(stream.id, first, stream.head):
        message = message_of(event)
        if message and message.role in ("user", "assistant", "tool") and not message.erased:
            yield message


def _event(item: "Item", shown: Mapping[int, Message], until: int) -> Remembered | Extracted | None:
    cited = shown.get(item.version)
    # Otherwise a fetched page could plant what would pass for the user's wishes.
    if cited is None or (item.kind == "feedback" and cited.role != "user"):
        return None
    if item.kind == "completed" or item.kind == "in_progress":
        return Extracted(item.kind, item.text, item.version, until)
    path = item.path if item.kind == "artifact" else None
    try:
        new = proposed(
            item.text, item.kind, area=item.area or None, why=item.why, path=path or None
        )
    except InvalidArgument:
        return None
    return replace(new, cites=(item.version,), extracted=True)


def bridge(
    stream: Stream[Session], features: Features, trigger: Trigger, extractor: Extractor | None
) -> Steps[Receipt]:
    """If the extractor fails, what is certain is still bridged, and its error is raised."""
    checked_choices([trigger], "trigger", ("request", "task", "topic"))
    require_extractor(extractor)
    stream.commit(lambda _: [])
    try:
        findings = yield from extract(
            stream, features, None if stream.state.is_archived else extractor
        )
    except Exception:
        _commit(stream, trigger, Findings())
        raise
    return _commit(stream, trigger, findings)


def extract_before(
    stream: Stream[Session], features: Features, trigger: Trigger, extractor: Extractor | None
) -> Steps[None]:
    """For a command that bridges anyway, and must go ahead whatever becomes of the extractor."""
    try:
        findings = yield from extract(stream, features, extractor)
    except Exception as error:
        detail = f"The extractor failed with {type(error).__name__}. Its next run will catch up."
        log.warning("extractor_failed", session=stream.id.id, detail=detail)
        return
    if findings.until:
        _commit(stream, trigger, findings)


def end(
    stream: Stream[Session],
    features: Features,
    no_writeback: str | None,
    extractor: Extractor | None,
) -> Steps[Receipt]:
    if no_writeback is not None and not checked_text(no_writeback, "no_writeback").strip():
        raise InvalidArgument("no_writeback is the reason why nothing is worth keeping. Give one.")
    require_extractor(extractor)
    stream.require_current()
    findings = yield from extract(stream, features, None if stream.state.is_archived else extractor)

    def decide(session: Session) -> list[Event]:
        reason = "ended" if no_writeback is None else f"ended with no writeback: {no_writeback}"
        if not (archived := session.archive(reason)):
            return []
        found = _events(stream, "end", findings) if findings.until else []
        recorded = stream.id in following(stream, Notebook).state().wrote_back
        if no_writeback is None and not (recorded or any(type(e) is Remembered for e in found)):
            raise WritebackMissing(
                f"Session {session.id} has recorded no knowledge, so it was not ended. Use "
                "`remember` for what is worth keeping, or say why there is nothing: "
                'no_writeback="…" in Python, --no-writeback on the command line.'
            )
        return found + archived

    return stream.commit(decide, exclusive=True)


def _commit(stream: Stream[Session], trigger: Trigger, findings: Findings) -> Receipt:
    # Archiving has bridged all that there is.
    return stream.commit(lambda s: [] if s.is_archived else _events(stream, trigger, findings))


def _events(stream: Stream[Session], trigger: Trigger, findings: Findings) -> list[Event]:
    notebook = following(stream, Notebook).state()
    if findings.until > notebook.extracted_until:
        return [*findings.events(stream), Bridged(trigger, findings.until)]
    return [Bridged(trigger)] if notebook.has_news and not notebook.due else []
