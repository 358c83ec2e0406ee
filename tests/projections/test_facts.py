import pytest

from support.conversation import user
from support.facts import Noted, note
from turnledger import InvalidArgument, Ledger
from turnledger.extend import Searchable

pytestmark = pytest.mark.every_store


def found(ledger, **filters):
    return sorted(hit.text for hit in ledger.search("zebra", **filters))


def test_a_searchable_event_is_a_fact_at_its_session_and_version(ledger, clock):
    session = ledger.create("s")
    session.append(user("zebra"))
    note(session, "zebra crossing")
    [hit] = ledger.search("zebra", role="fact")
    assert (hit.session_id, hit.version, hit.role, hit.time) == ("s", 3, "fact", clock.now)
    assert hit.text == "zebra crossing"


@pytest.mark.usefixtures("either_way")
def test_a_shared_fact_reaches_every_user_of_its_tenant_and_no_other_tenant(ledger):
    session = ledger.create(user="alice", labels=["vip"])
    note(session, "zebra private")
    note(session, "zebra shared", shared=True)
    assert found(ledger, user="bob") == found(ledger.for_user("bob")) == ["zebra shared"]
    assert found(ledger, user="alice") == ["zebra private", "zebra shared"]
    assert found(ledger.for_user("bob"), labels=["vip"]) == []
    assert found(ledger.for_tenant("other")) == []


def test_a_fact_replaces_only_earlier_ones_of_its_own_user_or_shared(ledger):
    alice, bob = ledger.create(user="alice"), ledger.create(user="bob")
    note(alice, "zebra alice", id="a")
    note(bob, "zebra bob", id="b")
    note(bob, "zebra shared", id="c", shared=True)
    note(ledger.for_tenant("other").create(user="bob"), "zebra", replaces=("b",))
    note(ledger.create(user="alice"), "zebra new", replaces=("a", "a", "b", "c", "d"))
    note(alice, "zebra later", id="d")
    assert found(ledger) == ["zebra bob", "zebra later", "zebra new"]


def test_facts_with_one_id_come_back_once_and_take_one_place(ledger):
    for name in ("alice", "alice", "bob"):
        note(ledger.create(user=name), "zebra", id="same")
    note(ledger.create(), "zebra and many other words")
    assert found(ledger, limit=2) == ["zebra", "zebra and many other words"]
    assert found(ledger, user="alice") == found(ledger, user="bob") == ["zebra"]


def test_an_erased_fact_vanishes_and_what_it_replaced_stays_replaced(ledger):
    session = ledger.create("s", user="alice")
    note(session, "zebra old", id="old")
    newer = note(ledger.create("t", user="alice"), "zebra new", replaces=("old",))
    ledger.erase(session_id="s", versions=[1])
    assert found(ledger, user="alice") == ["zebra new"]
    ledger.erase(session_id="t", versions=[newer])
    assert found(ledger, user="alice") == []


@pytest.mark.every_store
@pytest.mark.parametrize("whole", [False, True])
def test_an_erased_replacement_keeps_no_id_and_hides_only_what_it_had_replaced(ledger, whole):
    id = "alice@example.com"
    alice, bob = ledger.create(user="alice"), ledger.create(user="bob")
    note(alice, "zebra old", id=id)
    note(bob, "zebra bob", id=id)
    note(bob, "zebra shared", id="shared", shared=True)
    newer = note(ledger.create("t", user="alice"), "zebra new", replaces=(id, "shared"))
    note(alice, "zebra later", id=id)
    ledger.erase(session_id="t", **{} if whole else {"versions": [newer]})
    for _ in range(2):
        assert (found(ledger, user="alice"), found(ledger, user="bob")) == (
            ["zebra later"],
            ["zebra bob"],
        )
        ledger.rebuild()
    [erased] = ledger.events(type="erased")
    assert id not in repr(erased) and ledger.verify().ok


def test_a_process_that_lacks_the_event_type_hides_no_fact_from_one_that_has_it(url):
    with Ledger(url, events=[Noted]) as knowing, Ledger(url) as lacking:
        note(knowing.create(), "zebra")
        for _ in range(2):
            assert found(lacking) == []
            assert found(knowing) == ["zebra"]


@pytest.mark.parametrize("bad", [{"text": None}, {"replaces": "id"}, {"id": 7}, {"shared": "no"}])
def test_a_malformed_searchable_is_refused(bad):
    with pytest.raises(InvalidArgument):
        Searchable(**{"text": "zebra", **bad})


def test_widening_a_shared_fact_shows_its_conversation_only_to_its_own_user(ledger):
    session = ledger.create(user="alice")
    session.append(user("private"))
    note(session, "yak", shared=True)
    note(session, "zebra", shared=True)
    session.append(user("private too"))

    def neighbours(ledger, **filters):
        [hit] = ledger.search("zebra", neighbours=5, **filters)
        return [near.text for near in hit.before + hit.after]

    assert neighbours(ledger.for_user("alice")) == neighbours(ledger) == ["private", "private too"]
    assert neighbours(ledger.for_user("bob")) == neighbours(ledger, user="bob") == []
