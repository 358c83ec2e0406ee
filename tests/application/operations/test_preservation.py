"""A preservation stops erasure by every path."""

import pickle

import pytest

from support.conversation import assistant, user
from turnledger import InvalidArgument, Ledger, Preserved, SessionErased, SessionNotFound
from turnledger.core import eraser
from turnledger.core.eraser import Targets
from turnledger.extend import Projection
from turnledger_domain.preservation import PRESERVATION


def said(ledger, id):
    return [message.text for message in ledger.session(id).context()]


@pytest.fixture
def case(ledger):
    ledger.create("s", user="alice").append(user("evidence"))
    ledger.create("other", user="bob").append(user("chat"))
    return ledger


@pytest.mark.parametrize("scope", [{"user": "alice"}, {"session_id": "s"}, {"everything": True}])
def test_an_erasure_that_names_preserved_data_erases_nothing(case, scope):
    order = case.preserve(**scope, reason="case 17")
    case.session("s").append(assistant("later"))
    before = list(case.events())
    for selectors in (
        {"session_id": "s"},
        {"session_id": "s", "versions": [3]},
        {"user": "alice"},
        {"user": "alice", "dry_run": True},
        {"tenant": "default"},
    ):
        with pytest.raises(Preserved) as refused:
            case.erase(**selectors)
        assert pickle.loads(pickle.dumps(refused.value)).preservations == [order.id]
        assert "case 17" not in str(refused.value)
    assert list(case.events()) == before
    case.release(order.id, reason="closed")
    assert case.erase(user="alice").events == 3


@pytest.mark.every_store
def test_it_is_audited_and_covers_what_comes_later_and_nothing_else(case, clock):
    order = case.acting_as("counsel").preserve(user="alice", reason="case 17")
    case.create("later", user="alice")
    case.create("claimed")
    case.session("claimed", user="alice")
    case.work("w", user="alice").plan("Goal", tasks={"T1": "Do"})
    elsewhere = case.for_tenant("other")
    elsewhere.create("s", user="alice")
    assert elsewhere.preservations() == [] and elsewhere.erase(user="alice").events == 1
    clock.advance(10)
    for sweep in ({"idle_for": 5}, {"before": clock()}):
        assert case.erase(**sweep).preserved == ["claimed", "later", "s", "w"]
    assert not case.exists("other") and said(case, "s") == ["evidence"]
    assert case.preservations() == case.preservations(session_id="later") == [order]
    released = case.acting_as("judge").release(order.id, reason="closed")
    assert case.release(order.id, reason="again") == released
    assert (case.preservations(), case.preservations(released=True)) == ([], [released])
    trail = [(e.actor, e.data.reason) for e in case.events() if e.stream.kind == PRESERVATION]
    assert trail == [("counsel", "case 17"), ("judge", "closed")] and case.verify().ok


def test_data_is_free_only_when_its_last_preservation_is_released(ledger):
    ledger.work("w", user="alice").plan("Goal", tasks={"T1": "Do"})
    first, second = (ledger.preserve(**s, reason="x") for s in ({"user": "alice"}, {"work": "w"}))
    ledger.release(first.id, reason="closed")
    with pytest.raises(Preserved, match=second.id):
        ledger.erase(work="w")


def test_it_covers_what_the_data_was_made_from(case, clock):
    case.session("other").remember("The office is in Oslo", shared=True)
    case.session("s").inject(case.briefing(user="alice"))
    case.preserve(user="alice", reason="case 17")
    with pytest.raises(Preserved, match="Session s"):
        case.erase(user="bob")
    with pytest.raises(Preserved) as refused:
        case.for_user("bob").erase(session_id="other")
    assert "Session s" not in str(refused.value) and refused.value.preservations == []
    clock.advance(10)
    assert case.erase(idle_for=5).preserved == ["other", "s"]
    case.erase(before=clock())
    assert said(case, "other") == ["[erased]"] and len(case.knowledge(user="alice")) == 1


def test_it_covers_what_a_fork_inherits_and_not_what_its_parent_said_later(case, clock):
    case.session("s").fork("fork").fork("deeper")
    later = case.session("s").append(assistant("later")).version
    order = case.preserve(session_id="deeper", reason="case 17")
    for selectors in ({}, {"versions": [2]}):
        with pytest.raises(Preserved):
            case.erase(session_id="s", **selectors)
    assert case.preservations(session_id="s") == [order]
    clock.advance(10)
    parts = case.erase(user="alice", before=clock()).parts
    assert [(part.id, part.versions) for part in parts] == [("s", ((later, later),))]
    assert said(case, "deeper") == ["evidence"]


def before_the_next(monkeypatch, name, action):
    real = getattr(eraser, name)

    def interleaved(*arguments):
        monkeypatch.setattr(eraser, name, real)
        action()
        return real(*arguments)

    monkeypatch.setattr(eraser, name, interleaved)


@pytest.mark.every_store
def test_one_that_lands_between_the_check_and_the_beginning_wins(case, monkeypatch):
    before_the_next(monkeypatch, "_record", lambda: case.preserve(user="alice", reason="case 17"))
    with pytest.raises(Preserved):
        case.erase(user="alice")
    assert said(case, "s") == ["evidence"]


def test_a_sweep_that_meets_one_as_it_begins_goes_on_without_that(case, clock, monkeypatch):
    clock.advance(10)
    before_the_next(monkeypatch, "_record", lambda: case.preserve(user="alice", reason="case 17"))
    receipt = case.erase(idle_for=5)
    assert ([part.id for part in receipt.parts], receipt.preserved) == (["other"], ["s"])


def test_a_session_that_an_erasure_got_to_first_is_not_said_to_be_preserved(case, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(eraser, "require_unpreserved", lambda *_: None)  # It has looked already.
        before_the_next(patch, "fence", lambda: case.erase(session_id="s"))
        with pytest.raises(SessionErased):
            case.preserve(session_id="s", reason="case 17")
    assert case.preservations() == []


def test_an_erasure_that_has_begun_grows_into_nothing_preserved(case, monkeypatch):
    case.session("other").remember("The office is in Oslo", shared=True)
    briefing = case.briefing(user="alice")
    case.preserve(user="alice", reason="case 17")
    before_the_next(monkeypatch, "_record", lambda: case.session("s").inject(briefing))
    case.erase(user="bob")
    assert not case.exists("other") and case.health().ok
    assert "Oslo" in case.event("s", 3).data.text


def test_one_whose_record_was_erased_by_older_code_covers_everything(case, monkeypatch):
    order = case.preserve(user="alice", reason="case 17")
    scope = case._scope
    targets = Targets(scope.log.store)
    targets.add(scope.stream(order.id, PRESERVATION), (), whole=True)
    with monkeypatch.context() as patch:
        patch.setattr(eraser, "require_unpreserved", lambda *_: None)
        eraser.run(scope, targets, 0)
    assert [(o.id, o.unreadable) for o in case.preservations()] == [(order.id, True)]
    with pytest.raises(Preserved):
        case.erase(user="bob")
    case.release(order.id, reason="placed anew")
    assert case.erase(user="bob").events == 2 and case.verify().ok


def test_damage_neither_lifts_one_nor_hides_a_session_from_it(case):
    order, store = case.preserve(user="alice", reason="case 17"), case._scope.log.store
    store.blank("default/session/s", ((1, 1),))
    with pytest.raises(Preserved):
        case.erase(session_id="s")
    store.blank(f"default/{PRESERVATION}/{order.id}", ((1, 1),))
    with pytest.raises(Preserved):
        case.erase(user="bob")
    case.release(order.id, reason="damaged")
    assert case.erase(user="bob").events == 2


def test_one_user_can_neither_see_nor_lift_one(case):
    order, alice = case.preserve(user="alice", reason="case 17"), case.for_user("alice")
    for attempt in (
        alice.preservations,
        lambda: alice.release(order.id, reason="mine"),
        lambda: alice.preserve(user="alice", reason="mine"),
    ):
        with pytest.raises(InvalidArgument, match="one user"):
            attempt()
    with pytest.raises(Preserved) as refused:
        alice.erase(session_id="s")
    assert order.id not in str(refused.value)
    assert {event.stream.id for event in alice.events()} == {"s"}
    assert b"case 17" not in b"".join(case.export(user="alice"))


def test_placing_one_rebuilds_no_view():
    class Seen(Projection):
        name, version, positions = "seen", 1, []

        def apply(self, connection, events):
            self.positions += [event.position for event in events]

    with Ledger("memory://", projections=[seen := Seen()]) as ledger:
        ledger.create("s")
        ledger.project()
        ledger.preserve(everything=True, reason="case 17")
        ledger.project()
    assert seen.positions.count(1) == 1


def test_a_doubtful_request_preserves_nothing(case):
    for scope in ({}, {"user": ""}, {"user": "a", "everything": True}, {"everything": "no"}):
        with pytest.raises(InvalidArgument):
            case.preserve(**scope, reason="case 17")
    with pytest.raises(InvalidArgument, match="reason"):
        case.preserve(user="alice", reason=" ")
    with pytest.raises(SessionNotFound):
        case.preserve(session_id="typo", reason="case 17")
    with pytest.raises(InvalidArgument, match="no preservation"):
        case.release("typo", reason="closed")
    assert case.preservations(released=True) == []


@pytest.fixture
def copy(case, clock):
    with Ledger("memory://", clock=clock) as copy:
        assert case.copy_to(copy).ok
        yield copy


def test_a_copy_erases_nothing_that_its_destination_preserves(case, copy):
    order = copy.preserve(user="alice", reason="case 17")
    case.erase(user="alice")
    with pytest.raises(Preserved):
        case.copy_to(copy)
    assert said(copy, "s") == ["evidence"]
    copy.release(order.id, reason="closed")
    assert case.copy_to(copy).ok and not copy.exists("s")


def test_a_copy_ends_no_preserved_session_that_its_source_erases_meanwhile(case, copy):
    copy.preserve(user="alice", reason="case 17")
    for number in range(20):  # The copy reads a page at a time.
        case.create(f"filler-{number}")
    with pytest.raises(Preserved):
        case.copy_to(copy, progress=lambda *_: case.erase(user="alice"))
    assert said(copy, "s") == ["evidence"]


def test_a_copy_carries_preservations_and_releases_in_their_order_with_erasures(case, copy):
    case.session("s").append(assistant("regretted"))
    case.copy_to(copy)
    case.erase(session_id="s", versions=[3])
    order = case.preserve(user="alice", reason="case 17")
    own = copy.preserve(user="bob", reason="case 18")
    assert case.copy_to(copy).ok and case.copy_to(copy).ok
    assert said(copy, "s") == ["evidence", "[erased]"]
    assert copy.preservations() == [own, order]
    with pytest.raises(Preserved):
        copy.erase(user="alice")
    case.release(order.id, reason="closed")
    case.erase(user="alice")
    assert case.copy_to(copy).ok and not copy.exists("s") and copy.verify().ok


def test_erasing_whoever_placed_a_preservation_leaves_it_in_force_and_says_so(case):
    order = case.acting_as("counsel").preserve(user="alice", reason="case 17")
    assert case.erase(user="counsel").in_use == [order.id]
    assert case.preservations() == [order]
