"""Weighs the places at which the context could be cut, and chooses one."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from turnledger.guard.budget import Budget
from turnledger.guard.meter import PER_MESSAGE
from turnledger.memory import carrying
from turnledger_domain.session import compaction, cuts
from turnledger_domain.session.compaction import Plan
from turnledger_infrastructure.formats import notices

# A compaction that ends just under the threshold would be followed at once by another.
_GOAL = 0.85
_LEAST_GAIN = 0.1
_LARGEST_SUMMARY = 4000
_SMALLEST_SUMMARY = 5


class Option(NamedTuple):
    """`tokens` is the request's size afterwards, and `longest` the most that a summary may take.

    `beside` is the budget for what code writes beside the summary.
    """

    plan: Plan
    spared: frozenset[int]
    tokens: int
    longest: int
    beside: int


def choose(budget: Budget, under: int, needed: bool, to_the_request: bool) -> Option | None:
    """Keep as much as the settings ask for if that is enough, and else as much as will do."""
    options, now = list(_options(budget, under, to_the_request)), budget.tokens()
    if not options:
        return None
    if options[0].tokens <= under:
        return options[0]
    for most in (under * _GOAL, under, budget.room if needed else 0):
        if enough := [option for option in options if option.tokens <= most < now]:
            return enough[0]
    if needed:
        return options[-1]
    return options[0] if options[0].tokens <= now * (1 - _LEAST_GAIN) else None


def _options(budget: Budget, under: int, to_the_request: bool) -> Iterator[Option]:
    settings, state, count = budget.settings, budget.state, budget.meter.count
    sizes, estimate = budget.sizes(), budget.estimate()
    usual = min(budget.window // 10, under // 4, _LARGEST_SUMMARY)
    wanted = settings.summary_tokens or budget.as_estimate(usual)
    beside = max(wanted, min(carrying.LEAST_BUDGET, budget.window // 5))
    carried = count(carrying.carried(budget.session._stream, beside, count).text)
    pins = carrying.pins_taken_over(budget.session._stream, count)
    *shallower, deepest = cuts.ever_deeper(state, settings.keep_turns)
    for cut in [deepest] if to_the_request else shallower:
        if not (plan := compaction.plan(state, cut, 0)):
            continue
        freed = sum(sizes[version].tokens for version in plan.covered)
        freed -= PER_MESSAGE + count(notices.SUMMARY) + carried
        if settings.compaction == "handoff":
            # A briefing also quotes the user's requests, and names the work done and the files.
            more = max(min(wanted, freed // 3), 0)
            freed, beside = freed - more, carried - pins + more
        allowed = max(min(wanted, freed // 2), 20)
        longest = min(2 * allowed, freed - 1)
        if longest >= _SMALLEST_SUMMARY:
            plan = replace(plan, request=replace(plan.request, budget=allowed))
            after = budget.calibration.corrected(estimate - freed + min(allowed, longest))
            yield Option(plan, cut.spared, after, longest, beside)
