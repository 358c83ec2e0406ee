"""The stored bytes, read as docs/record.md describes them and with no help from the product."""

import json
import logging
import subprocess
import sys
from base64 import b64decode, b64encode
from hashlib import sha256

import pytest

from support.conversation import (
    FORMATS,
    assistant,
    calls,
    sql,
    system,
    user,
)
from support.provider_server import reply_body
from support.validators import problems
from turnledger import (
    ContextGuard,
    NewerFormat,
)
from turnledger.core import turns
from turnledger_domain.session.aggregate import Session
from turnledger_domain.session.events import CORE_EVENTS
from turnledger_domain.streams import StreamId
from turnledger_infrastructure import formats
from turnledger_infrastructure.record.layout import decode_header, hash_of
from turnledger_infrastructure.record.mapper import RecordMapper
from turnledger_infrastructure.record.registry import Registry

PRIVATE = "PRIVATE"
ROWS = "SELECT stream, version, header, body FROM turnledger_events ORDER BY position"


@pytest.fixture
def busy(on_disk):
    """A fork whose history has every core event, with a marker in every piece of text."""
    p = PRIVATE
    session = on_disk.acting_as(p).create("s", user=p, title=p, labels={p: p})
    session.append(system(p), user(p, name=p), calls("a", "b", "c", name=p), key=p)
    session.start_call("a")
    session.renew_lease("a")
    session.request_approval("b", reason=p)
    session.decide("b", approved=False, reason=p)
    session.resolve("a")
    session.resolve("c", result=p * 500)
    session.resolve("a", result=p)
    session.inject(p)
    session.append(user(p))
    guard, reply = ContextGuard(10_000, max_result_tokens=100), reply_body("anthropic", p)
    guard.call(session, lambda **_: reply, format="anthropic", model=p, system=p)
    session.pin(session.context()[-1])
    session.retitle(p + "2")
    session.label({p: p + "2"})
    session.compact(lambda _: p, keep_turns=1)
    session.rewrite([*session.context(), user(p), assistant(p)], reason=p)
    last = session.context()[-1].version
    session.retract([last], reason=p)
    live = [message.version for message in session.context()]
    session.commit(lambda batch: batch.place([*live, last], reason=p))
    with session.turn(user(p), key=p + "2"):
        turns._renew(session._stream, session._stream.owner)
        session.commit(lambda batch: batch.clear(reason=p))
        session.append(user(p), assistant(p))
    session.archive(reason=p)
    fork = session.fork("f", title=p)
    fork.append(calls("d", name=p))
    fork.request_approval("d")
    fork.commit(lambda batch: batch.end_wait("d"))
    fork.request_approval("d")
    assert {event.type for event in on_disk.events()} | {"erased"} > {
        cls.event_type for cls in CORE_EVENTS
    }
    return fork


def test_a_log_can_be_verified_from_the_documented_format_alone(busy, path):
    hashes, heads = {}, {}
    for stream, version, stored, body in sql(path, ROWS):
        header = json.loads(stored)
        assert (header["stream"], header["version"]) == (stream, version)
        assert b64decode(header["digest"]) == sha256(body).digest()
        assert b64decode(header["prev"]) == hashes.get(
            (header.get("parent", stream), version - 1), b""
        )
        if carry := header.get("carry"):
            carried = [hashes[stream, v] for a, b in carry["versions"] for v in range(a, b + 1)]
            assert b64decode(carry["digest"]) == sha256(b"".join(carried)).digest()
        hashes[stream, version] = sha256(stored).digest()
        heads[stream] = (stream, version, hashes[stream, version])
    assert set(sql(path, "SELECT stream, version, hash FROM turnledger_heads")) == set(
        heads.values()
    )


def test_no_header_holds_text_and_every_body_has_its_own_salt(busy, path):
    rows = sql(path, ROWS)
    # A model's name stays, since no bill can be made without it.
    headers = [header.replace(f'"model":"{PRIVATE}'.encode(), b"") for _, _, header, _ in rows]
    assert not [header for header in headers if PRIVATE.encode() in header]
    assert len({json.loads(body)["salt"] for *_, body in rows}) == len(rows)


def test_a_session_folds_to_the_same_shape_with_every_body_gone(busy, path):
    mapper, blank = RecordMapper(Registry()), Session()
    for stream, _, stored, _ in sql(path, ROWS):
        blank.apply(
            mapper.open(StreamId.parse(stream), decode_header(stored), hash_of(stored), None, 0)
        )
    live = list(blank.live.values())
    assert [(m.version, m.role) for m in live] == [(m.version, m.role) for m in busy.context()]
    assert [(c.key, c.state) for c in blank.open_calls] == [
        (c.key, c.state) for c in busy.open_calls
    ]
    assert all(message.erased for message in live)
    assert PRIVATE not in repr(vars(blank))
    for format in FORMATS:
        assert problems(format, formats.render(format, live)) == []


def test_the_views_accept_events_with_no_body(busy, on_disk):
    status, last = on_disk.info("f").status, busy.version
    on_disk.erase(session_id="f", versions=range(1, last + 1))
    assert all(on_disk.event("f", version).erased for version in range(1, last + 1))
    on_disk.rebuild()
    assert on_disk.info("f").status == status == "waiting"
    assert on_disk.search(PRIVATE) == []
    # The erasure's own event says again whose session it is.
    shown = on_disk.markdown("f") + repr(on_disk.sessions())
    assert PRIVATE not in shown.replace(f"User: {PRIVATE}", "").replace(f"user={PRIVATE!r}", "")


def append_from_the_future(path, **fields):
    [(stream, version, hash)] = sql(path, "SELECT * FROM turnledger_heads WHERE stream LIKE '%/s'")
    body = b'{"salt":"AAAA","data":{"text":"x"}}'
    header = {
        "stream": stream,
        "version": version + 1,
        "time": "2030-01-01T00:00:00Z",
        "prev": b64encode(hash).decode(),
        "digest": b64encode(sha256(body).digest()).decode(),
        **fields,
    }
    stored = json.dumps(header).encode()
    row = (stream, version + 1, header["type"], stored, body)
    sql(path, "INSERT INTO turnledger_events VALUES (NULL, ?, ?, ?, ?, ?)", *row)
    move = "UPDATE turnledger_heads SET version = ?, hash = ? WHERE stream = ?"
    sql(path, move, version + 1, sha256(stored).digest(), stream)


@pytest.mark.parametrize(
    "fields",
    [{"type": "clipped"}, {"type": "injected", "schema": 2}],
)
def test_an_unknown_core_type_or_version_is_newer_format_and_not_damage(on_disk, path, fields):
    session = on_disk.create("s")
    on_disk.create("other")
    append_from_the_future(path, **fields)
    for use in (lambda: on_disk.resume("s"), lambda: session.append(user("x")), session.refresh):
        with pytest.raises(NewerFormat, match="Upgrade"):
            use()
    assert on_disk.verify().ok
    assert [info.status for info in on_disk.sessions()] == ["active", "active"]


def test_a_stored_type_is_never_imported(on_disk, path):
    on_disk.create("s")
    append_from_the_future(path, type="antigravity.fly")
    assert on_disk.resume("s").version == 2
    assert "antigravity" not in sys.modules


def test_logs_have_ids_and_timings_and_never_content(on_disk, caplog):
    with caplog.at_level(logging.DEBUG, "turnledger"):
        on_disk.create("s", title=PRIVATE).append(user(PRIVATE))
    record = caplog.records[-1]
    assert (record.tenant, record.session, record.version) == ("default", "s", 2)
    assert record.ms > 0
    assert PRIVATE not in caplog.text


@pytest.mark.long
@pytest.mark.parametrize(
    ("set_up", "speaks"), [("", False), ("import structlog; structlog.configure()", True)]
)
def test_the_library_is_silent_until_logging_is_configured(url, path, set_up, speaks):
    path.with_name("ledger.db.views").write_text("garbage, which is worth a warning " * 99)
    program = f"{set_up}\nimport turnledger\nturnledger.Ledger({url!r}).sessions()"
    ran = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert ("views_damaged" in ran.stdout, ran.stderr) == (speaks, "")
    assert bool(ran.stdout) == speaks
