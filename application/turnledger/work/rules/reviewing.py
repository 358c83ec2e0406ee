"""The gate at the end: every reviewer approves the work as it finally stands."""

from turnledger import InvalidArgument
from turnledger.extend import Event, checked_id, checked_text
from turnledger.work.aggregate import Work
from turnledger.work.events import Finished, Reviewed
from turnledger.work.rules.checks import broken, listed, require_plan, task_in


def review(
    work: Work,
    reviewer: str,
    approved: bool,
    reason: str,
    reopen: tuple[str, ...],
    as_of: int | None,
) -> list[Event]:
    reviewer, reason = checked_id(reviewer, "reviewer id"), checked_text(reason, "reason")
    _check_verdict(approved, reason, reopen, as_of)
    reviewers = require_plan(work).reviewers
    if reviewer not in reviewers:
        raise broken(
            work,
            "in_the_plan",
            f"{reviewer} is not among the reviewers ({listed(reviewers) or 'it has none'}). "
            "Add one with revise().",
        )
    reopens = tuple(task_in(work, id).id for id in reopen)
    _require_tasks_done(work, "reviewed")
    changed_at = work._board.changed_at
    if as_of is not None and as_of < changed_at:
        raise broken(
            work,
            "review_is_current",
            f"It changed at version {changed_at}, after the version {as_of} that {reviewer} read. "
            "Review it again.",
        )
    # A review that is repeated, with nothing changed since, has nothing to add.
    standing = [r for r in work.reviews if r.reviewer == reviewer and r.version > changed_at]
    if (
        standing
        and not reopens
        and (standing[-1].approved, standing[-1].reason) == (approved, reason)
    ):
        return []
    return [Reviewed(reviewer, approved, reopens, reason)]


def finish(work: Work) -> list[Event]:
    if work.status == "finished":
        return []
    require_plan(work)
    _require_tasks_done(work, "finished")
    if lacking := [f"{id} ({v})" for id, v in work.verdicts.items() if v != "approved"]:
        raise broken(
            work,
            "all_approved",
            f"Every reviewer must approve it as it stands. Get a review from {listed(lacking)}.",
        )
    return [Finished()]


def _require_tasks_done(work: Work, verb: str) -> None:
    if work.open_tasks:
        raise broken(
            work,
            "tasks_done",
            f"It cannot be {verb} while tasks are open. "
            f"Complete or cancel {listed(task.id for task in work.open_tasks)}.",
        )


def _check_verdict(approved: object, reason: str, reopen: tuple[str, ...], as_of: object) -> None:
    if not isinstance(approved, bool):
        raise InvalidArgument(f"approved must be True or False, not {approved!r}.")
    if approved and reopen:
        raise InvalidArgument("Only a rejection reopens tasks. Pass approved=False.")
    if not approved and not reason.strip():
        raise InvalidArgument("A rejection needs a reason. Say what has to change.")
    if as_of is not None and type(as_of) is not int:
        raise InvalidArgument(f"as_of is a version of the work, not {as_of!r}.")
