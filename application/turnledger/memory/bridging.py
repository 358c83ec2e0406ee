"""Runs the bridge on request, before a compaction, and at a session's end."""

from turnledger.extension_handles import following
from turnledger.idempotency import Receipt
from turnledger.memory.events import Bridged, Trigger
from turnledger.memory.extraction import Findings, extract, require_extractor
from turnledger.memory.notebook import Notebook
from turnledger.steps import Steps
from turnledger.stream import Stream
from turnledger_domain.errors import InvalidArgument, WritebackMissing
from turnledger_domain.events import Event
from turnledger_domain.extractions import Extractor
from turnledger_domain.knowledge import Remembered
from turnledger_domain.session.aggregate import Session
from turnledger_domain.values import checked_choices, checked_text
from turnledger_infrastructure.logs import log


def bridge(
    stream: Stream[Session], trigger: Trigger, extractor: Extractor | None
) -> Steps[Receipt]:
    """If the extractor fails, what is certain is still bridged, and its error is raised."""
    checked_choices([trigger], "trigger", ("request", "task", "topic"))
    require_extractor(extractor)
    stream.commit(lambda _: [])
    try:
        findings = yield from extract(stream, None if stream.state.is_archived else extractor)
    except Exception:
        _commit(stream, trigger, Findings())
        raise
    return _commit(stream, trigger, findings)


def extract_before(
    stream: Stream[Session], trigger: Trigger, extractor: Extractor | None
) -> Steps[None]:
    """For a command that bridges anyway, and must go ahead whatever becomes of the extractor."""
    try:
        findings = yield from extract(stream, extractor)
    except Exception as error:
        detail = f"The extractor failed with {type(error).__name__}. Its next run will catch up."
        log.warning("extractor_failed", session=stream.id.id, detail=detail)
        return
    if findings.until:
        _commit(stream, trigger, findings)


def end(
    stream: Stream[Session], no_writeback: str | None, extractor: Extractor | None
) -> Steps[Receipt]:
    if no_writeback is not None and not checked_text(no_writeback, "no_writeback").strip():
        raise InvalidArgument("no_writeback is the reason why nothing is worth keeping. Give one.")
    require_extractor(extractor)
    stream.require_current()
    findings = yield from extract(stream, None if stream.state.is_archived else extractor)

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
