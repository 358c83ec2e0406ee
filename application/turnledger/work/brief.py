"""What a session must not lose about its work, written by code and within a budget."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum, auto

from turnledger import InvalidArgument
from turnledger.extend import Source
from turnledger.work.aggregate import Work
from turnledger.work.fitting import Line, fit
from turnledger.work.values import WorkTask


class _Rank(IntEnum):
    """The most important comes first, and gives way last."""

    HEADING = auto()
    GOAL = auto()
    AGENT = auto()
    IN_PROGRESS = auto()
    LIVE_DELEGATION = auto()
    VERDICTS = auto()
    REJECTION = auto()
    READY = auto()
    WAITING = auto()
    QUESTION = auto()
    PAST_DELEGATION = auto()
    PAST_REJECTION = auto()
    DONE = auto()
    DETAIL = auto()


def brief(work: Work, budget: int, count: Callable[[str], int]) -> tuple[str, tuple[Source, ...]]:
    """Text of at most `budget` tokens by `count`, and the events whose text it quotes.

    It is empty if the work is, or if not even its heading fits. No id is ever cut.
    """
    if type(budget) is not int or budget < 0:
        raise InvalidArgument(f"budget is a whole number of tokens, not {budget!r}.")
    if not work.version:
        return "", ()
    lines = [*_overview(work), *_tasks(work), *_reviews(work), *_delegations(work)]
    text, quoted = fit(
        lines, lambda text: count(text) <= budget, essential=_Rank.GOAL, urgent=_Rank.REJECTION
    )
    return text, work._sources(quoted)


def _overview(work: Work) -> Iterator[Line]:
    done = len(work.tasks) - len(work.open_tasks)
    progress = f", {done} of {len(work.tasks)} tasks done" if work.plan else ""
    yield Line(_Rank.HEADING, f"Work {_id(work.name)} ({work.status}{progress})")
    if work.plan:
        yield Line(_Rank.GOAL, "Goal", work.plan.goal, work._board.goal_at)
    if work.agent:
        yield Line(_Rank.AGENT, f"Current agent: {_id(work.agent)}", named_at=work._agent[1])
    for asked in work.open_questions:
        yield Line(_Rank.QUESTION, f"Open question {asked.version}", asked.text, asked.version)


def _tasks(work: Work) -> Iterator[Line]:
    board = work._board
    for task in work.open_tasks:
        rank, standing = _standing(work, task)
        id, claimed_at = _id(task.id), task.version if task.agent else 0
        yield Line(rank, f"Task {id} ({standing})", task.text, board.worded_at[task.id], claimed_at)
        # The text of a rejection is given once, with the reviews.
        if task.reason and not any(review.version == task.version for review in board.reviews):
            why = _Rank.WAITING if task.state == "blocked" else _Rank.DETAIL
            yield Line(why, f"  Why {id} is {task.state}", task.reason, task.version, aside=True)
        if task.acceptance:
            at = board.acceptance_at[task.id]
            yield Line(_Rank.DETAIL, f"  Acceptance of {id}", task.acceptance, at, aside=True)
    for state in ("completed", "cancelled"):
        if ids := [task.id for task in work.tasks.values() if task.state == state]:
            yield Line(_Rank.DONE, f"Already {state}: {_ids(ids)}")


def _standing(work: Work, task: WorkTask) -> tuple[_Rank, str]:
    if task.state == "in_progress":
        return _Rank.IN_PROGRESS, "in progress" + (f" by {_id(task.agent)}" if task.agent else "")
    if task.state == "blocked":
        return _Rank.WAITING, "blocked"
    if awaited := work.awaited(task.id):
        return _Rank.WAITING, f"waits for {_ids(awaited)}"
    return _Rank.READY, "ready"


def _reviews(work: Work) -> Iterator[Line]:
    verdicts, reviews = work.verdicts, work.reviews
    if verdicts:
        standing = ", ".join(f"{_id(id)} {verdict}" for id, verdict in verdicts.items())
        yield Line(_Rank.VERDICTS, f"Reviews: {standing}")
    latest = {review.reviewer: review for review in reviews}
    for review in reversed(reviews):
        if not review.approved:
            stands = review is latest[review.reviewer] and review.reviewer in verdicts
            rank = _Rank.REJECTION if stands else _Rank.PAST_REJECTION
            head = f"{'Rejected' if stands else 'Rejected earlier'} by {_id(review.reviewer)}"
            head += f", reopening {_ids(review.reopened)}" if review.reopened else ""
            yield Line(rank, head, review.reason, review.version)


def _delegations(work: Work) -> Iterator[Line]:
    reviewing = [id for id, verdict in work.verdicts.items() if verdict != "approved"]
    live = {*(task.id for task in work.open_tasks), *reviewing}
    for given in work.delegations:
        rank = _Rank.LIVE_DELEGATION if given.task in live else _Rank.PAST_DELEGATION
        head = f"Delegated {_id(given.task)} to {_id(given.agent)}: session {_id(given.session_id)}"
        yield Line(rank, head, named_at=given.version)


def _id(id: str) -> str:
    """Any text is an id, so one that could be misread is quoted."""
    if re.fullmatch(r"[\w./@-]+", id):
        return id
    return json.dumps(id, ensure_ascii=not id.isprintable())


def _ids(ids: Iterable[str]) -> str:
    return ", ".join(map(_id, ids))
