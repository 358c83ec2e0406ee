"""The given/when/then kit passes when it should, and above all fails when it should."""

import subprocess
import sys
from collections import defaultdict
from datetime import UTC, datetime
from functools import cached_property

import pytest

from turnledger import InvalidArgument, InvalidMessage, Ledger
from turnledger.extend import ERASED, Aggregate, Event, Fold, Retitled, Source
from turnledger.testing import given


class Granted(Event, frozen=True):
    event_type = "acme.granted"

    cents: int


class Spent(Event, frozen=True):
    event_type = "acme.spent"
    permanent = ("cents",)

    cents: int
    note: str = ""


class Quoted(Event, frozen=True):
    event_type = "acme.quoted"

    version: int

    def sources(self):
        return (Source.of(self.version),)


class OverBudget(Exception):
    currency = "EUR"


class Purse:
    __slots__ = ("coins", "owner")


class Budget(Aggregate):
    kind = "acme.budget"
    events = (Granted, Spent)

    def __init__(self):
        self.left, self.seen, self.tags = 0, [], set()
        self.by_user, self.purse = defaultdict(int), Purse()
        self.purse.coins, self.purse.owner = {"gold": [1]}, self

    def apply(self, event):
        self.seen.append(event)
        if event.data:
            self.left += event.data.cents * (1 if isinstance(event.data, Granted) else -1)

    @cached_property
    def currency(self):
        return "EUR"

    def spend(self, cents):
        if cents > self.left:
            raise OverBudget(f"Only {self.left} cents are left.")
        return [Spent(cents)] if cents else []


FUNDED = given(Budget, Granted(100))


def spend(cents):
    return lambda budget: budget.spend(cents)


def failure(check, *arguments, **options):
    with pytest.raises(AssertionError) as failed:
        check(*arguments, **options)
    return str(failed.value)


def test_each_step_goes_on_from_the_last_and_changes_no_earlier_one():
    spent = FUNDED.when(spend(70)).then(Spent(70))
    refused = spent.when(spend(70)).then_refused(OverBudget, match=r"Only \d+", currency="EUR")
    last = refused.given(Granted(50)).when(spend(0)).then().when(spend(5)).when(spend(70))
    assert (last.events, last.state.left, last.then_accepted().version) == ([Spent(70)], 5, 5)
    assert (FUNDED.state.left, spent.state.left, refused.version) == (100, 30, 2)


def test_a_test_that_changes_the_state_it_was_shown_misleads_no_command():
    funded = given(Budget, Granted(100))
    funded.state.left = 0
    funded.when(spend(70)).then(Spent(70))


def test_other_events_fail_with_the_fields_that_differ():
    outcome = FUNDED.when(lambda budget: [Granted(1), Spent(70, "tea")])
    assert failure(outcome.then, Granted(1), Spent(60, "tea")).splitlines() == [
        "The command returned other events (- expected, + returned)",
        "  Granted(cents=1)",
        "- Spent(cents=60, note='tea')",
        "+ Spent(cents=70, note='tea')",
        "    Spent.cents: expected 60, got 70",
    ]


@pytest.mark.parametrize(
    ("expected", "line"),
    [
        ([], "+ Granted(cents=1)"),
        ([Granted(1)], "+ Granted(cents=2)"),
        ([Granted(1), Granted(2), Granted(3)], "- Granted(cents=3)"),
        ([Granted(2), Granted(1)], "- Granted(cents=1)"),
        ([Granted(1), Quoted(2)], "- Quoted(version=2)"),
    ],
)
def test_events_must_match_in_number_order_and_type(expected, line):
    outcome = FUNDED.when(lambda budget: [Granted(1), Granted(2)])
    assert line in failure(outcome.then, *expected).splitlines()


@pytest.mark.parametrize(
    "step",
    [
        lambda outcome: outcome.then(),
        lambda outcome: outcome.then(Spent(101)),
        lambda outcome: outcome.then_accepted(),
        lambda outcome: outcome.when(spend(1)),
        lambda outcome: outcome.state,
        lambda outcome: outcome.events,
    ],
)
def test_a_refusal_that_was_not_expected_fails_with_its_cause(step):
    with pytest.raises(AssertionError, match="raised OverBudget: Only 100") as failed:
        step(FUNDED.when(spend(101)))
    assert isinstance(failed.value.__cause__, OverBudget)


@pytest.mark.parametrize(
    ("cents", "error", "options", "said"),
    [
        (1, OverBudget, {}, "returned\n  Spent(cents=1"),
        (0, OverBudget, {}, "returned no events"),
        (101, KeyError, {}, "Expected KeyError, but the command raised OverBudget"),
        (101, OverBudget, {"match": "Only 99"}, "matching 'Only 99', but"),
        (101, OverBudget, {"currency": "USD"}, "Its currency is 'EUR'"),
        (101, OverBudget, {"rule": None}, "Its rule is missing"),
    ],
)
def test_a_refusal_must_be_the_one_expected(cents, error, options, said):
    assert said in failure(FUNDED.when(spend(cents)).then_refused, error, **options)


@pytest.mark.parametrize("cents", [1, 101], ids=["accepted", "refused"])
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda b: setattr(b, "left", 99), "Budget.left: was 100, is 99"),
        (lambda b: setattr(b, "new", 1), "Budget.new: was nothing, is 1"),
        (lambda b: b.tags.add("x"), "Budget.tags: was {}, is {'x'}"),
        (lambda b: b.seen.clear(), "Budget.seen[0].data.cents: was 100, is nothing"),
        (lambda b: b.by_user.update(ann=1), "Budget.by_user['ann']: was nothing, is 1"),
        (lambda b: b.purse.coins["gold"].append(2), "Budget.purse.coins['gold'][1]: was nothing"),
    ],
)
def test_a_command_that_changes_the_state_fails_and_is_told_where(change, said, cents):
    assert said in failure(FUNDED.when, lambda budget: (change(budget), budget.spend(cents))[1])


def test_a_change_to_a_default_on_the_class_is_a_change_of_state():
    class Careless(Budget):
        shared = []

    assert "Careless.shared[0]" in failure(given(Careless).when, lambda b: b.shared.append(1) or [])


def test_reading_a_cached_property_or_a_defaultdict_is_no_change():
    FUNDED.when(lambda b: [Spent(b.by_user["ann"], b.currency)]).then(Spent(0, "EUR"))


def test_a_command_may_be_a_generator():
    def twice(budget):
        yield from budget.spend(1)
        yield from budget.spend(budget.left + 1)

    FUNDED.when(twice).then_refused(OverBudget)


def test_an_erased_event_arrives_as_a_ledger_gives_it():
    events = [Granted(100), Spent(70, "for Ann")]
    with Ledger("memory://") as ledger:
        ledger.aggregate(Budget, "b").execute(lambda budget: events)
        ledger.erase(aggregate=(Budget, "b"), versions=[1, 2])
        real = ledger.aggregate(Budget, "b").state.seen
    seen = given(Budget, *events).erased().state.seen
    left = [(1, True, None), (2, True, Spent(70, ERASED))]
    assert [(e.version, e.erased, e.data) for e in seen] == left
    assert [(e.erased, e.data) for e in seen] == [(e.erased, e.data) for e in real]


class Everything(Fold):
    events = (Granted, Quoted, Retitled)

    def __init__(self):
        self.seen = []

    def apply(self, event):
        self.seen.append(event)


def test_erasure_takes_the_events_named_and_those_made_from_them():
    scenario = given(Everything, Granted(1), Granted(2), Quoted(1), Quoted(2), Quoted(3)).erased(1)
    assert [e.version for e in scenario.given(Granted(3)).state.seen if e.erased] == [1, 3, 5]


def test_a_fold_that_cannot_take_an_erased_event_fails():
    class Careless(Budget):
        def apply(self, event):
            self.left += event.data.cents

    with pytest.raises(AttributeError, match="cents"):
        given(Careless, Granted(1)).erased(1)


def test_events_have_the_id_time_and_actor_that_were_set_and_a_command_is_one_commit():
    noon = datetime(2030, 1, 1, 12, tzinfo=UTC)
    scenario = given(Budget, Granted(9), id="support").at(noon).acting_as("ann")
    first, *rest = scenario.when(lambda budget: [Spent(1), Spent(2)]).state.seen
    assert (str(first.stream), first.actor, first.time < noon) == (
        "Acme.budget support",
        None,
        True,
    )
    assert [(e.time, e.actor, e.ends_commit) for e in rest] == [
        (noon, "ann", False),
        (noon, "ann", True),
    ]


def test_a_fold_gets_only_its_own_types_and_from_where_it_starts():
    class Latest(Everything):
        starts_at = Granted

    history = [Granted(1), Retitled("a"), Granted(2), Spent(1), Retitled("b")]
    for fold, versions in ((Everything, [1, 2, 3, 5]), (Latest, [3, 5])):
        assert [e.version for e in given(fold, *history, events=[Spent]).state.seen] == versions


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda: given(Granted(1)), "Name the class first"),
        (lambda: given(type("Nameless", (Budget,), {"kind": "bare"})), "namespaced kind"),
        (lambda: given(Budget, [Granted(1)]), "one for each argument"),
        (lambda: given(Budget, Quoted(1)), "List it in the `events`"),
        (lambda: FUNDED.when(lambda budget: [Quoted(1)]), "List it in the `events`"),
        (lambda: FUNDED.when(lambda budget: [Retitled("x")]), "only namespaced events"),
        (lambda: FUNDED.when(lambda budget: Spent(1)), "returns a list of events"),
        (lambda: FUNDED.when(lambda budget: None), "returns a list of events"),
        (lambda: FUNDED.when(lambda budget: [Spent("all")]), "cannot be stored"),
        (lambda: FUNDED.when(spend(1)).then([Spent(1)]), "one for each argument"),
        (lambda: FUNDED.when(spend(101)).then_refused(OverBudget()), "class of exception"),
        (lambda: FUNDED.erased(2), "no version 2"),
        (lambda: FUNDED.at("noon"), "time zone"),
    ],
)
def test_misuse_and_what_a_ledger_would_refuse_are_refused_with_their_cause(misuse, cause):
    with pytest.raises((InvalidArgument, InvalidMessage), match=cause):
        misuse()


def test_the_kit_needs_no_pytest_and_no_database():
    program = """
import sys
sys.modules.update(dict.fromkeys(["pytest", "Crypto", "sqlite3", "psycopg"]))
from turnledger import Work
from turnledger.testing import given
given(Work).when(lambda work: []).then()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
