"""Short ways to set up a work in tests."""

from contextlib import contextmanager

import pytest

from turnledger import WorkRuleBroken


def planned(ledger, name="w", **options):
    """T2 depends on T1, and there are two reviewers."""
    work = ledger.work(name, **options)
    work.plan(
        "the goal",
        tasks={"T1": "first task", "T2": "second task"},
        dependencies={"T2": ["T1"]},
        acceptance={"T2": "tests pass"},
        reviewers=["F1", "F2"],
    )
    return work


def do(work, *tasks):
    for task in tasks:
        work.start(task)
        work.complete(task, evidence=f"proof of {task}")
    return work


def states(work):
    return {task.id: task.state for task in work.replay().tasks.values()}


def facts(state):
    """All that a `Work` shows, to compare one with another."""
    names = (name for name in dir(state) if not name.startswith("_"))
    return {name: value for name in names if not callable(value := getattr(state, name))}


@contextmanager
def refused(work, rule):
    work.refresh()
    before = work.version
    with pytest.raises(WorkRuleBroken, match=rule) as caught:
        yield
    work.refresh()
    assert (caught.value.rule, work.version) == (rule, before)
