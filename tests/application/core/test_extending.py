import runpy
from datetime import UTC, datetime
from typing import Any

import pytest

from support.conversation import (
    sql,
    turns,
    user,
)
from support.manual import ROOT
from turnledger import (
    InvalidArgument,
    Ledger,
    NewerFormat,
    Receipt,
    SessionArchived,
)
from turnledger.extend import (
    Archived,
    Event,
    Fold,
    Source,
)

EXAMPLES = ROOT / "examples"
PRINTED = {
    "forward_events.py": "{'acme': 24, 'globex': 12}",
    "own_event.py": "{3: 4}",
    "own_aggregate.py": "Only 30 cents are left.",
    "own_feature.py": "## Refunds so far\n30 cents, in 3 refunds.",
    "own_projection.py": "{'acme': 24, 'globex': 12}",
    "own_summarizer.py": "Discussed so far: order 17, order 18.",
    "shared_work.py": "Edited T1, T2, T3, T2; the work is finished.",
}

own_event = runpy.run_path(str(EXAMPLES / "own_event.py"))
Rated, Ratings = own_event["Rated"], own_event["Ratings"]
Budget = runpy.run_path(str(EXAMPLES / "own_aggregate.py"))["Budget"]


class FirstRated(Event, frozen=True):
    event_type = "acme.rated"
    reply: int
    thumbs_up: bool


class Noted(Event, frozen=True):
    event_type = "acme.noted"
    permanent = ("about",)

    about: int
    value: Any = None
    at: datetime | None = None

    def sources(self):
        return (Source.of(self.about),)


def collecting(*classes):
    class Collected(Fold):
        events = classes

        def __init__(self):
            self.seen = []

        def apply(self, event):
            self.seen.append(event.data)

    return Collected


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_each_example_runs(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out.strip() == PRINTED[example.name]


def test_an_old_schema_is_upcast_and_a_newer_one_blocks_only_its_fold(url):
    with Ledger(url) as old, Ledger(url) as new:
        old.create("s").execute(collecting(FirstRated), lambda _: [FirstRated(3, thumbs_up=True)])
        session = new.resume("s")
        session.execute(Ratings, lambda ratings: ratings.rate(5, 2))
        assert session.state(Ratings).stars == {3: 5, 5: 2}
        behind = old.resume("s")
        behind.append(user("still works"))
        with pytest.raises(NewerFormat, match="schema 2"):
            behind.state(collecting(FirstRated))


def test_a_ledger_without_the_extension_resumes_compacts_verifies_and_copies(url):
    with Ledger(url) as extended, Ledger(url) as plain, Ledger("memory://") as copy:
        session = extended.create("s")
        session.append(*turns(2))
        session.execute(Ratings, lambda ratings: ratings.rate(3, 4))
        extended.aggregate(Budget, "b").execute(lambda budget: budget.grant(9))

        assert plain.resume("s").compact(keep_turns=1)
        assert plain.verify().ok
        assert [info.id for info in plain.sessions()] == ["s"]
        assert plain.events(type="acme.rated")[0].data.fields == {"reply": 3, "stars": 4}
        plain.copy_to(copy)
        assert copy.resume("s").state(Ratings).stars == {3: 4}
        assert copy.aggregate(Budget, "b").state.left == 9


def test_a_fold_follows_replays_and_forks(ledger):
    session = ledger.create("s")
    for stars in (1, 2):
        session.execute(Ratings, lambda ratings, stars=stars: ratings.rate(7, stars))
    assert ledger.replay("s", version=2).state(Ratings).stars == {7: 1}
    assert session.fork(version=2).state(Ratings).stars == {7: 1}
    assert session.state(Ratings).stars == {7: 2}


def test_an_own_event_causes_no_conflict_and_holds_no_session(ledger):
    session = ledger.create("s")
    ledger.resume("s").execute(Ratings, lambda ratings: ratings.rate(1, 1))
    assert session.append(user("q")).version == 3
    session.archive()
    with pytest.raises(SessionArchived):
        session.execute(Ratings, lambda ratings: ratings.rate(1, 2))


def test_an_own_event_round_trips_with_its_sources_and_permanent_fields(on_disk, path):
    noted = Noted(1, {"_type_": "os.system", "_data_": "x\0"}, datetime(2026, 1, 1, tzinfo=UTC))
    on_disk.create("s").execute(collecting(Noted), lambda _: [noted])
    event = on_disk.events()[-1]
    assert (event.data, event.sources) == (noted, (Source.of(1),))
    [(header,)] = sql(path, "SELECT header FROM turnledger_events WHERE version = 2")
    assert b'"about":1' in header
    assert b"os.system" not in header


@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        ([Noted(1, b"raw")], "no bytes"),
        ([Noted(1, float("inf"))], "no inf"),
        ([Noted(1, object())], "cannot be stored"),
        ([Noted("one")], "Expected `int`"),
        ([Noted(1), Archived()], "only namespaced events"),
        ([FirstRated(1, True)], "not an event type of this ledger"),
        (Noted(1), "a list of events"),
        (None, "a list of events"),
    ],
)
def test_a_bad_event_is_refused_before_anything_is_written(ledger, returned, cause):
    with pytest.raises(InvalidArgument, match=cause):
        ledger.create("s").execute(collecting(Noted), lambda _: returned)
    assert ledger.resume("s").version == 1


def test_a_badly_declared_event_type_is_refused_at_the_start():
    class Bare(Event, frozen=True):
        event_type = "rated"

    class Leaping(Event, frozen=True):
        event_type = "acme.leaping"
        schema_version = 3
        upcasters = {2: dict}

    for classes, cause in (
        ([Bare], "namespaced"),
        ([Leaping], r"upcasters\[1\]"),
        ([Rated, FirstRated], "both have the event type"),
        ([dict], "not a subclass"),
    ):
        with pytest.raises(InvalidArgument, match=cause):
            Ledger("memory://", events=classes)


def test_an_aggregate_writes_nothing_until_its_first_command_and_keeps_to_its_tenant(ledger):
    budget = ledger.aggregate(Budget, "s")
    assert (budget.version, ledger.events()) == (0, [])
    assert budget.execute(lambda b: b.grant(5), key="k") == Receipt(1)
    assert ledger.aggregate(Budget, "s").execute(lambda b: b.grant(5), key="k").duplicate
    assert ledger.aggregate(Budget, "s").state.left == 5
    assert ledger.for_tenant("other").aggregate(Budget, "s").state.left == 0
    assert not ledger.exists("s")


@pytest.mark.every_store
def test_a_refusal_is_never_based_on_old_state(ledger):
    old = ledger.aggregate(Budget, "b")
    ledger.aggregate(Budget, "b").execute(lambda budget: budget.grant(5))
    old.execute(lambda budget: budget.spend(5))
    assert old.state.left == 0


@pytest.mark.every_store
def test_aggregates_are_listed_replayed_exported_and_erased_one_by_one(ledger):
    for id in ("b", "a"):
        budget = ledger.for_user("alice").aggregate(Budget, id)
        budget.execute(lambda budget: budget.grant(5))
        budget.execute(lambda budget: budget.spend(2))
    assert (ledger.aggregates(Budget), budget.replay(version=1).left) == (["a", "b"], 5)
    assert len(list(ledger.export(aggregate=(Budget, "a")))) == 3
    assert ledger.erase(user="alice").events == 0
    assert ledger.erase(aggregate=(Budget, "a")).events == 2
    assert ledger.for_user("bob").aggregates(Budget) == ["b"]
    with pytest.raises(InvalidArgument, match="ownable"):
        ledger.aggregate(Budget, "b", user="alice")


@pytest.mark.parametrize(
    "selector",
    [{"work": None}, {"work": ""}, {"aggregate": None}, {"aggregate": (Budget, None)}],
)
def test_a_stream_selector_that_came_out_empty_never_widens_an_erasure(on_disk, selector):
    on_disk.create("s", user="alice")
    with pytest.raises(InvalidArgument):
        on_disk.erase(user="alice", **selector)
    assert on_disk.exists("s")
