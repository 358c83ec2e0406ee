"""What is put into a prompt is shared, or belongs to the same user as the prompt."""

import json

import pytest

from support.conversation import assistant, turns, user

LABELS = {"routine": "digest", "cwd": "/app"}


def run(ledger, owner):
    name = owner or "nobody"
    ledger.work(name, user=owner).plan(f"invoices goal-of-{name}", tasks={"T1": "Send"})
    session = ledger.create(name, user=owner, labels=LABELS, work=name)
    session.append(user(f"invoices request-of-{name}"), assistant("ok"))
    session.remember(f"invoices fact-of-{name}")
    session.checkpoint(notes=f"invoices note-of-{name}")
    return session


@pytest.mark.every_store
@pytest.mark.parametrize("reader", [None, "bob"])
@pytest.mark.parametrize(
    "selector",
    [
        {},
        {"routine": "digest"},
        {"labels": ["cwd"]},
        {"query": "invoices"},
        {"query": "invoices", "routine": "digest"},
        {"work": "alice", "routine": "digest"},
    ],
    ids=str,
)
def test_no_selector_brings_in_what_is_another_users(ledger, reader, selector):
    run(ledger, reader), run(ledger, "alice")
    text = ledger.briefing(user=reader, budget=4000, **selector)
    assert f"fact-of-{reader or 'nobody'}" in text and "alice" not in text


@pytest.mark.every_store
def test_with_no_user_a_users_session_gives_only_what_it_shared(ledger):
    run(ledger, "alice").remember("The office shuts at five", shared=True)
    text = ledger.briefing(session_id="alice", routine="digest")
    assert "shuts at five" in text and "alice" not in text
    assert "note-of-alice" in ledger.briefing(user="alice", session_id="alice")


@pytest.mark.every_store
def test_users_better_matches_do_not_crowd_out_what_has_no_owner(ledger):
    hers = ledger.create(user="alice")
    for number in range(40):
        hers.append(user(f"late invoices {number}"))
        hers.remember(f"late invoices {number}")
    run(ledger, None)
    text = ledger.briefing(query="late invoices")
    assert "fact-of-nobody" in text and "request-of-nobody" in text


def test_a_hook_with_no_user_tells_nothing_of_a_users(on_disk, cli):
    run(on_disk, None), run(on_disk, "alice")
    event = {"hook_event_name": "SessionStart", "session_id": "alice", "source": "compact"}
    event["cwd"] = LABELS["cwd"]
    told = cli("hook", stdin=json.dumps(event).encode()).out
    assert "note-of-nobody" in told and "alice" not in told


def carried(session):
    session.append(*turns(3))
    session.compact(keep_turns=1)
    return [session.context()[0].text, session.handoff().injected[0]]


@pytest.mark.parametrize("owner", [None, "bob"])
def test_a_compaction_and_a_handoff_carry_nothing_of_another_users(ledger, owner):
    run(ledger, "alice")
    session = ledger.create(user=owner, labels=LABELS, work="alice")
    session.remember("Use PostgreSQL", kind="decision")
    assert all("Use PostgreSQL" in text and "alice" not in text for text in carried(session))


@pytest.mark.parametrize("id", ["s", "fork"])
def test_a_claimed_session_still_carries_its_earlier_decisions(ledger, id):
    session = ledger.create("s")
    session.remember("Use PostgreSQL", kind="decision")
    session.fork("fork")
    assert all("Use PostgreSQL" in text for text in carried(ledger.session(id, user="alice")))


@pytest.mark.every_store
@pytest.mark.parametrize("claim_is_erased", [False, True])
def test_what_a_session_knew_before_it_was_claimed_is_its_users(ledger, claim_is_erased):
    ledger.create("s").remember("Lives in Lyon")
    assert "Lyon" in ledger.briefing()
    version = ledger.session("s", user="alice").version
    if claim_is_erased:
        ledger.erase(session_id="s", versions=[version])
    for _ in ("as it was built", "rebuilt"):
        assert "Lyon" not in ledger.briefing() + ledger.briefing(query="Lyon")
        assert "Lyon" in ledger.briefing(user="alice")
        ledger.rebuild()
    assert ledger.session("s").remember("Lives in Lyon").count == 2
