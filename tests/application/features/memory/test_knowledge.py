"""Recording knowledge, consolidating it, and who can find it."""

import random

import pytest

from support.conversation import calls, spoil, turns, user
from turnledger import InvalidArgument, Ledger, Message, SessionArchived


def texts(entries):
    return [entry.text for entry in entries]


@pytest.mark.every_store
def test_an_entry_has_its_source_and_later_sessions_find_it(ledger, clock):
    session = ledger.create("s", user="alice", history=[user("Which db?"), calls("c1")])
    entry = session.remember(
        "Use PostgreSQL", kind="decision", area="db", why="Row security", cites=2
    )
    assert (entry.session_id, entry.version, entry.cites, entry.time) == ("s", 4, (2,), clock.now)
    assert ledger.knowledge(user="alice", kind="decision", area="db") == [entry]
    assert ledger.knowledge(kind="fact") == ledger.knowledge(area="other") == []
    (hit,) = ledger.for_user("alice").search("row security")
    assert (hit.role, hit.session_id, hit.version) == ("fact", "s", 4)


@pytest.mark.every_store
def test_only_shared_knowledge_crosses_users_and_none_crosses_tenants(ledger):
    session = ledger.create(user="alice")
    private = session.remember("The zebra is mine")
    session.remember("The zebra is in the lobby", shared=True)
    bob, other = ledger.for_user("bob"), ledger.for_tenant("other")
    assert texts(bob.knowledge()) == texts(bob.search("zebra")) == ["The zebra is in the lobby"]
    assert bob.knowledge(user="alice") == other.knowledge() == other.search("zebra") == []
    assert "mine" not in bob.briefing() + bob.briefing(query="zebra") + ledger.briefing(
        query="zebra"
    )
    assert other.briefing(user="alice") == bob.briefing(user="alice") == ""
    with pytest.raises(InvalidArgument, match="no knowledge"):
        bob.create().remember("No it is not", supersedes=private.id)


@pytest.mark.every_store
def test_a_repeat_reinforces_and_adds_its_details(ledger, clock):
    first = ledger.create(user="alice").remember("Deploys are on Fridays.")
    clock.advance(60)
    again = ledger.create(user="alice").remember("deploys are  on fridays", area="ops")
    other = ledger.create(user="bob").remember("Deploys are on Fridays.")
    assert (again.id, again.count, again.area, again.last_time) == (first.id, 2, "ops", clock.now)
    assert (again.text, other.count) == ("Deploys are on Fridays.", 1)
    assert ledger.knowledge(user="alice") == [again]
    assert len(ledger.search("deploys", user="alice")) == 1


@pytest.mark.every_store
def test_rivals_for_a_key_are_flagged_until_one_supersedes_and_nothing_is_deleted(ledger):
    session = ledger.create(user="alice")
    old, new = (session.remember(f"The port is {port}", key="port") for port in (80, 443))
    ledger.create(user="bob").remember("The port is 22", key="port")
    assert [entry.conflicts for entry in ledger.knowledge()] == [(new.id,), (old.id,), ()]

    settled = session.remember("The port is 443", supersedes=old)
    assert (settled.id, settled.conflicts) == (new.id, ())
    assert texts(ledger.search("port", user="alice")) == ["The port is 443"]
    everything = ledger.knowledge(user="alice", superseded=True)
    assert [entry.superseded_by for entry in everything] == [new.id, None]
    assert session.remember("The port is 80").id not in (old.id, new.id)
    assert len(ledger.search("port", user="alice")) == 2


@pytest.mark.every_store
def test_erasing_a_correction_does_not_revive_what_it_replaced(ledger):
    session = ledger.create("s", user="alice", history=turns(1))
    old = session.remember("Lives in Oslo")
    session.remember("Lives in Rome", supersedes=old, cites=session.context()[0])
    assert texts(ledger.knowledge()) == ["Lives in Rome"]
    ledger.erase(session_id="s", versions=[2])
    for _ in ("as it was left", "rebuilt"):
        [left] = ledger.knowledge(superseded=True)
        assert (left.id, left.superseded_by) == (old.id, "[erased]")
        assert not (ledger.knowledge() or ledger.search("lives") or ledger.briefing(user="alice"))
        ledger.rebuild()
    session = session.handoff()
    assert "Oslo" not in session.injected[0]
    again = session.remember("Lives in Oslo")
    assert again.id != old.id and ledger.knowledge() == [again]
    assert texts(ledger.search("lives")) == ["Lives in Oslo"]
    ledger.erase(user="alice")
    assert ledger.knowledge(superseded=True) == []


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("Wrote /srv/q3.pdf.", "/srv/q3.pdf"),
        (r"See C:\out\q3.pdf, please", r"C:\out\q3.pdf"),
        ("At (s3://bucket/q3.pdf)", "s3://bucket/q3.pdf"),
    ],
)
def test_an_artifacts_full_path_is_found_in_its_text(on_disk, text, path):
    assert on_disk.create().remember(text, kind="artifact").path == path


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"text": " "}, "no text"),
        ({"text": 5}, "must be text"),
        ({"kind": "rumour"}, "no kind of knowledge 'rumour'"),
        ({"kind": "artifact", "text": "Wrote out/q3.pdf and ~/q4.pdf"}, "full path"),
        ({"kind": "artifact", "path": "q3.pdf"}, "full path"),
        ({"area": ""}, "area"),
        ({"shared": "yes"}, "True or False"),
        ({"supersedes": "nothing"}, "no knowledge 'nothing'"),
        ({"cites": 1}, "no message to cite"),
        ({"cites": [9]}, "no 9"),
    ],
)
def test_a_bad_entry_is_refused_and_nothing_is_written(on_disk, options, cause):
    session = on_disk.create()
    with pytest.raises(InvalidArgument, match=cause):
        session.remember(**{"text": "Something"} | options)
    assert session.version == 1


def test_a_private_entry_cannot_take_a_shared_one_from_everybody(on_disk):
    shared = on_disk.create(user="alice").remember("Lunch is at noon", shared=True)
    bob = on_disk.create(user="bob")
    with pytest.raises(InvalidArgument, match="must be shared too"):
        bob.remember("Lunch is at one", supersedes=shared)
    bob.archive()
    with pytest.raises(SessionArchived):
        bob.remember("Too late")


def test_knowledge_from_a_damaged_session_is_not_served(url, path):
    with Ledger(url) as ledger:
        ledger.create("s").remember("Trust this")
        assert len(ledger.knowledge()) == 1
        spoil(path, "version = 2")
        assert not ledger.verify().ok
        assert ledger.knowledge() == []


def test_the_cli_remembers_lists_briefs_hands_off_and_ends(on_disk, cli):
    on_disk.create("s", user="alice", history=turns(1))
    assert cli("end", "s").status == 1
    first = cli(
        "remember", "s", "Use \x1b[31mMySQL", "--kind", "decision", "--key", "db"
    ).out.strip()
    assert first in cli("remember", "s", "Use PostgreSQL", "--key", "db").err
    assert [entry["id"] for entry in cli("knowledge", "--kind", "decision", "--json").json] == [
        first
    ]
    shown = cli("knowledge").out, cli("brief", "mysql", "use", "--user", "alice").out
    assert all("MySQL" in text and "\x1b" not in text for text in shown)
    assert cli("handoff", "s", "next").out == cli("handoff", "s").out == "next\n"
    assert cli("end", "next", "--no-writeback", "Nothing happened").status == 0
    assert cli("remember", "next", "x", "--kind", "rumour").status == 1


def test_remember_returns_the_entry_as_the_whole_of_the_users_knowledge_has_it(ledger, clock):
    sessions, chance = [ledger.create(user=name) for name in ("a", "b", None)], random.Random(1)
    for _ in range(40):
        clock.advance(1)
        session, text, shared = (
            chance.choice(sessions),
            chance.choice("vwxyz"),
            chance.random() < 0.3,
        )
        readable = [e for e in ledger.knowledge() if e.user == session.user and e.shared == shared]
        replaced = [entry for entry in readable if entry.text != text][: chance.random() < 0.2]
        key = chance.choice([None, None, "k", "l"])
        entry = session.remember(text, key=key, shared=shared, supersedes=replaced)
        assert session.user is None or entry in ledger.knowledge(user=session.user)


@pytest.mark.every_store
@pytest.mark.parametrize("owner", ["alice", None])
def test_one_users_ledger_shows_a_shared_fact_and_not_where_it_came_from(ledger, owner, tmp_path):
    session = ledger.create("private-id", user=owner)
    said = session.append(Message.user("Look up")).version
    session.remember("The sky is blue", kind="decision", shared=True, cites=said)
    session.remember("Sky maps: https://example.com/sky", kind="artifact", shared=True)
    bob = ledger.for_user("bob")
    bob.notes(tmp_path / "notes")
    entry, hit = bob.knowledge()[0], bob.search("blue", neighbours=2)[0]
    assert (entry.user, entry.session_id, entry.version, entry.cites) == (None, "", 0, ())
    assert (hit.session_id, hit.version, hit.before) == ("", 0, ())
    for shown in (
        entry,
        hit,
        bob.briefing(query="blue"),
        [page.read_text() for page in (tmp_path / "notes").rglob("*.md")],
        bob.create().remember("The sky is blue", kind="decision", shared=True),
    ):
        assert "is blue" in str(shown) and "private-id" not in str(shown)
        assert "alice" not in str(shown)

    for reader in (ledger, *([ledger.for_user(owner)] if owner else [])):
        entry, hit = reader.knowledge(user=owner)[0], reader.search("maps", user=owner)[0]
        assert (entry.user, entry.cites) == (owner, (said,))
        assert entry.session_id == hit.session_id == "private-id"
