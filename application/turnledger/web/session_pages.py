"""The pages of one session."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from starlette.responses import RedirectResponse, Response

from turnledger import (
    Erased,
    InvalidArgument,
    NewerFormat,
    ReplayMismatch,
    SessionErased,
    SessionNotFound,
    SessionQuarantined,
    TranscriptEntry,
)
from turnledger.text.request_diff import compare_requests
from turnledger.web import session_model, sub_agents
from turnledger.web.html import as_json
from turnledger.web.request import Visit
from turnledger.web.request_changes import changes
from turnledger.web.session_model import Subject


def _of_session(page: Callable[[Visit, Subject], Response]) -> Callable[[Visit], Response]:
    @wraps(page)
    def answer(visit: Visit) -> Response:
        try:
            subject = Subject(visit.ledger, visit.id)
        except SessionErased:
            return _erased(visit)
        except SessionNotFound:
            _require_not_lost(visit)
            raise
        try:
            return page(visit, subject)
        except SessionQuarantined:
            if subject.report:
                raise
        # Damage that nobody had noticed. What comes before it can still be shown.
        return page(visit, Subject(visit.ledger, visit.id, verify=True))

    return answer


def _require_not_lost(visit: Visit) -> None:
    """The list has a session that an anchor holds and the log lacks."""
    if any(
        info.id == visit.id for info in visit.ledger.sessions(status="damaged", prefix=visit.id)
    ):
        reason = "none of its events is in the log"
        text = f"Session {visit.id} is damaged: {reason}. Restore it from a backup."
        raise SessionQuarantined(text, session_id=visit.id, version=1, reason=reason)


def _erased(visit: Visit) -> Response:
    report, erasure = visit.ledger.verify(session_id=visit.id), None
    with suppress(SessionQuarantined):
        erasure = visit.ledger.event(visit.id, report.events)
    return visit.show("erased", code=410, id=visit.id, report=report, erasure=erasure)


@_of_session
def transcript(visit: Visit, subject: Subject) -> Response:
    around = visit.number("around")
    window = session_model.window(subject, visit.number("after"), visit.number("before"), around)
    hit = session_model.sought(window.rows, around, visit.text("q"))
    return visit.show("transcript", subject=subject, window=window, around=around, hit=hit)


@_of_session
def origin(visit: Visit, subject: Subject) -> Response:
    if (parent := subject.info.labels.get(sub_agents.PARENT)) is None:
        raise InvalidArgument(f"Session {subject.id} is not a sub-agent's.")
    start, links = sub_agents.origin_of(visit.ledger, subject.info), visit.links
    url = links.message(parent, start.call.version) if start else links.session(parent)
    return RedirectResponse(url, 303)


@_of_session
def moment(visit: Visit, subject: Subject) -> Response:
    ledger, id, version = visit.ledger, subject.id, visit.number("version")
    if version is None or "version" not in visit.request.path_params:
        # The latest moment moves on, so it is given an address that will not.
        return RedirectResponse(visit.links.moment(id, version or subject.last or 1), 303)
    subject.require_sound(version)
    now = ledger.replay(id, version=version)
    live = now.context()
    end = max(len(live) - (visit.number("skip") or 0), 0)
    start = max(end - session_model.PAGE, 0)
    change = ledger.diff(ledger.replay(id, version=version - 1), now) if version > 1 else None
    return visit.show_part_or(
        "moment",
        "moment",
        subject=subject,
        now=now,
        event=ledger.event(id, version),
        change=change,
        added={message.version for message in change.added} if change else set(),
        rows=session_model.of_messages(live)[start:end],
        live=len(live),
        earlier=len(live) - start if start else None,
    )


@_of_session
def message(visit: Visit, subject: Subject) -> Response:
    return visit.show(
        "message", subject=subject, rows=session_model.of_entries(subject, [_entry(visit, subject)])
    )


@_of_session
def replaced(visit: Visit, subject: Subject) -> Response:
    edit = _entry(visit, subject)
    done = visit.number("after") or 0
    left = sorted(version for version in edit.replaced if version > done)
    page = visit.ledger.transcript(
        subject.id,
        version=edit.version,
        start=left[0] if left else edit.version + 1,
        limit=session_model.PAGE,
    )
    return visit.show_part_or(
        "replaced",
        "replaced",
        subject=subject,
        edit=edit,
        rows=session_model.of_entries(
            subject, [entry for entry in page if entry.replaced_by == edit.version]
        ),
        later=page[-1].version if page and page[-1].version < left[-1] else None,
    )


def _entry(visit: Visit, subject: Subject) -> TranscriptEntry:
    subject.require_sound(version := visit.number("version") or 0)
    for entry in visit.ledger.transcript(
        subject.id, version=subject.last, start=max(version, 1), before=version + 1
    ):
        return entry
    raise InvalidArgument(f"Session {subject.id} has no message or edit at version {version}.")


@_of_session
def calls(visit: Visit, subject: Subject) -> Response:
    around = visit.number("around")
    before = subject.chart_end(around) if around else visit.number("before")
    chart = subject.chart(before, whole=bool(visit.text("whole")))
    return visit.show_part_or("calls", "chart", subject=subject, chart=chart)


@_of_session
def call(visit: Visit, subject: Subject) -> Response:
    number, request, refusal = visit.number("number") or 0, None, None
    attempt = visit.ledger.call(subject.id, number)
    subject.require_sound(attempt.version)
    try:
        request = visit.ledger.request(subject.id, number)
    except (Erased, NewerFormat, ReplayMismatch) as error:
        refusal = str(error)
    return visit.show("call", subject=subject, call=attempt, request=request, refusal=refusal)


@_of_session
def request_json(visit: Visit, subject: Subject) -> Response:
    request = _request(subject, visit.number("number") or 0)
    return Response(as_json(request), media_type="application/json")


@_of_session
def request_diff(visit: Visit, subject: Subject) -> Response:
    number, id = visit.number("number") or 0, visit.text("session") or subject.id
    other = subject if id == subject.id else Subject(visit.ledger, id)
    other_number = visit.number("from") or max(number - 1, 1)
    before, after = _request(other, other_number), _request(subject, number)
    return visit.show(
        "call_diff",
        subject=subject,
        number=number,
        other=other,
        other_number=other_number,
        differences=compare_requests(before, after),
        changes=changes(before, after),
    )


def _request(subject: Subject, number: int) -> dict[str, Any]:
    subject.require_sound(subject.ledger.call(subject.id, number).version)
    return subject.ledger.request(subject.id, number)


@_of_session
def knowledge(visit: Visit, subject: Subject) -> Response:
    entries = visit.page_of(subject.knowledge)
    note = visit.ledger.replay(subject.id, version=subject.last).note() if subject.last else None
    return visit.show(
        "session_knowledge", subject=subject, entries=entries, note=note, related=subject.related
    )


@_of_session
def integrity(visit: Visit, subject: Subject) -> Response:
    subject = subject if subject.report else Subject(visit.ledger, subject.id, verify=True)
    return visit.show_part_or("integrity", "verdict", subject=subject)


@_of_session
def hold(visit: Visit, subject: Subject) -> Response:
    return visit.show_part_or("hold", "hold", subject=subject)
