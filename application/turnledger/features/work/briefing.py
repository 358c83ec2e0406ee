"""What a session must not lose about its work, written by code and within a budget."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from turnledger_domain.errors import InvalidArgument
from turnledger_domain.events import Source
from turnledger_domain.work.aggregate import Work
from turnledger_domain.work.values import WorkTask

_WIDTHS = (2000, 1000, 500, 250, 120, 60)
_NO_TEXT, _NO_LINE = 0, -1


class Line(NamedTuple):
    """A `head`, which is kept whole or not at all, and a `text`, which may be shortened.

    `text_at` is the version that holds the text, and `named_at` one that holds a name in the head.
    An `aside` is nothing without its text.
    """

    rank: int
    head: str
    text: str = ""
    text_at: int = 0
    named_at: int = 0
    aside: bool = False


def fit(
    lines: Sequence[Line], fits: Callable[[str], bool], *, essential: int, urgent: int
) -> tuple[str, set[int]]:
    """The text, and the versions that it quotes.

    Lines ranked up to `essential` keep some text for as long as they stay. If other lines have to
    go anyway, so do those up to `urgent`.
    """
    # With its whitespace folded, no stored text can start a line of its own.
    lines = [line._replace(text=" ".join(line.text.split())) for line in lines]
    whole = _render(lines, {})
    if fits(whole[0]):
        return whole
    bare = {i: _NO_TEXT if line.rank > essential else _WIDTHS[-1] for i, line in enumerate(lines)}
    tiers = [essential] if fits(_render(lines, bare)[0]) else [urgent, essential]
    # Counting may be dear, so the fewest cuts that are enough are found by halving.
    cuts = list(_cuts(lines, tiers))
    counts = range(len(cuts), 0, -1)
    enough = bisect_left(counts, True, key=lambda n: not fits(_render(lines, dict(cuts[:n]))[0]))
    return _render(lines, dict(cuts[: counts[enough - 1]])) if enough else ("", set())


def _cuts(lines: Sequence[Line], tiers: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Each is a line's index and its new width, in the order in which they are made."""
    order = sorted(range(len(lines)), key=lambda index: (lines[index].rank, index), reverse=True)
    for width in _WIDTHS:
        yield from ((index, width) for index in order if len(lines[index].text) > width)
    for tier in tiers:
        lesser = [index for index in order if lines[index].rank > tier]
        yield from ((index, _NO_TEXT) for index in lesser)
        yield from ((index, _NO_LINE) for index in lesser if not lines[index].aside)
        order = order[len(lesser) :]
    yield from ((index, _NO_LINE) for index in order[:-1])


def _render(lines: Sequence[Line], widths: dict[int, int]) -> tuple[str, set[int]]:
    written, quoted, left_out = [], set[int](), 0
    for index, line in enumerate(lines):
        width = widths.get(index, len(line.text))
        left_out += width == _NO_LINE
        if line.text and width > _NO_TEXT:
            written.append(f"{line.head}: {_shortened(line.text, width)}")
            quoted |= {line.text_at, line.named_at}
        elif width != _NO_LINE and not line.aside:
            written.append(line.head)
            quoted.add(line.named_at)
    more = [f"(+{left_out} more)"] if left_out else []
    return "\n".join(written + more), quoted - {0}


def _shortened(text: str, width: int) -> str:
    if len(text) <= width:
        return text
    # Cutting between words keeps a mention of T12 from becoming one of T1.
    words, space, _ = text[: width + 1].rpartition(" ")
    return f"{words} …" if space else f"{text[:width]}…"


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
