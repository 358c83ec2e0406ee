"""The body that names a user can go before a view has read the event that accounts for it."""

from contextlib import suppress

import pytest

from support.conversation import user
from turnledger import Ledger, SessionNotFound
from turnledger_projections.runner import builder


@pytest.fixture
def midway(url, monkeypatch):
    """Runs `ask` with an erasure that blanks bodies just after the view has chosen its target."""

    def run(ledger, erase, ask):
        feed, pending = ledger._scope.log.feed, [erase]
        last_position = feed.last_position

        def stale(tenant=None):
            found = last_position(tenant)
            if pending:
                with Ledger(url, views="memory://") as far:
                    pending.pop()(far)
                monkeypatch.setattr(feed, "last_position", lambda tenant=None: found)
            return found

        monkeypatch.setattr(feed, "last_position", stale)
        monkeypatch.setattr(builder, "_BATCH", 1)
        try:
            return ask()
        finally:
            assert not pending
            monkeypatch.undo()

    return run


def alices(ledger, is_claimed):
    session = ledger.create("chat", user=None if is_claimed else "alice")
    session.append(user("zebra"))
    session.remember("Alice keeps a zebra")
    ledger.session("chat", user="alice")


def erasing(is_claimed, whole):
    part = {} if whole else {"versions": [4 if is_claimed else 1]}
    return lambda far: far.erase(session_id="chat", **part)


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("is_claimed", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_it_is_never_listed_without_its_user(on_disk, midway, is_built, is_claimed, whole):
    alices(on_disk, is_claimed)
    if is_built:
        on_disk.sessions()
    on_disk.create("open")
    listed = midway(on_disk, erasing(is_claimed, whole), on_disk.sessions)
    assert [info.id for info in listed if info.user is None] == ["open"]
    after = {info.id: info.user for info in on_disk.sessions()}
    assert after == {"open": None} | ({} if whole else {"chat": "alice"})


@pytest.mark.parametrize("whole", [False, True])
def test_it_is_never_described_without_its_user(on_disk, midway, whole):
    alices(on_disk, False)
    with suppress(SessionNotFound):
        assert midway(on_disk, erasing(False, whole), lambda: on_disk.info("chat")).user == "alice"


def test_its_knowledge_is_not_briefed_to_a_reader_with_no_user(on_disk, midway):
    alices(on_disk, True)
    assert "zebra" not in midway(on_disk, erasing(True, False), on_disk.briefing)
    assert "zebra" not in on_disk.briefing()
    assert "keeps a zebra" in on_disk.briefing(user="alice")


def test_it_is_not_briefed_by_its_id_to_a_reader_with_no_user(on_disk, url, monkeypatch):
    alices(on_disk, False)
    reader, pending = on_disk._scope.log.reader, [erasing(False, False)]
    load = reader.load

    def late(*given):
        with Ledger(url, views="memory://") as far:
            while pending:
                pending.pop()(far)
        return load(*given)

    on_disk._scope.log.cache.clear()
    monkeypatch.setattr(reader, "load", late)
    assert "zebra" not in on_disk.briefing(session_id="chat")
    assert not pending


def test_a_session_with_no_user_is_listed_again_once_its_opening_is_accounted_for(on_disk):
    on_disk.create("open").append(user("zebra"))
    for version in (1, 3):
        on_disk.erase(session_id="open", versions=[version])
        assert [(info.id, info.user) for info in on_disk.sessions()] == [("open", None)]
        on_disk.rebuild()
        assert on_disk.info("open").user is None
