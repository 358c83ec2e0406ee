"""A planner, an orchestrator, two delegates and four reviewers take one plan to its end.

The orchestrator's process is killed in the middle of a tool call. Its replacement knows only the
work's name and its own session's id, and no task is lost or done twice.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from turnledger import Ledger, Message, SessionHandle, ToolCall, WorkHandle, WorkTask

WORK = "rate-limits"
AGENTS = {"T1": "explorer", "T2": "builder", "T3": "builder"}
REVIEWERS = ["F1", "F2", "F3", "F4"]


def open_ledger(folder: Path) -> Ledger:
    return Ledger(f"sqlite:///{folder}/agents.db")


def plan(ledger: Ledger) -> None:
    session, work = ledger.create("planner", work=WORK), ledger.work(WORK)
    session.append(Message.user("Put rate limits on the API."))
    work.draft("requirements", "At most 100 requests a minute.")
    question = work.draft("questions", "For each key, or for each address?")
    session.append(Message.assistant("For each key, or for each address?"), Message.user("Key."))
    work.answer(question, "For each key.")
    work.plan(
        "Limit each API key to 100 requests a minute",
        tasks={"T1": "Find every route", "T2": "Add the limiter", "T3": "Document the limit"},
        dependencies={"T2": ["T1"], "T3": ["T2"]},
        acceptance={"T2": "The 101st request gets a 429"},
        reviewers=REVIEWERS,
    )


def orchestrate(work: WorkHandle, session: SessionHandle, folder: Path, die_in: str = "") -> None:
    work.assign("orchestrator")
    # There is one orchestrator, so a task in progress is one that it was doing when it died.
    for task in work.state.open_tasks:
        if task.state == "in_progress":
            carry_out(work, task, session, folder, die_in)
    while ready := work.next():
        work.start(ready[0], agent=AGENTS[ready[0].id])
        carry_out(work, work.state.tasks[ready[0].id], session, folder, die_in)


def carry_out(
    work: WorkHandle, task: WorkTask, session: SessionHandle, folder: Path, die_in: str
) -> None:
    child, edits = work.delegate(task, agent=AGENTS[task.id]), folder / "edits.txt"
    # Each claim has its own version, so these keys add nothing when a claim is taken up again.
    claim = f"{task.id}@{task.version}"
    request = Message.user(task.text), Message.assistant(tool_calls=[ToolCall("c1", "edit", "{}")])
    child.append(*request, key=f"{claim} asked")
    for call in child.open_calls:
        if call.state == "requested":
            child.start_call(call)
        if call.key not in edits.read_text():  # A call that was started may have run.
            edits.write_text(f"{edits.read_text()}{task.id} {call.key}\n")
        if task.id == die_in:
            os.kill(os.getpid(), signal.SIGKILL)
        child.resolve(call, result="edited")
    child.append(Message.assistant("Done."), key=f"{claim} replied")
    work.note("learnings", f"{task.id} took one edit.", key=f"{claim} noted")
    work.complete(task, evidence=f"See session {child.id}.")
    session.append(Message.user("Carry on."), Message.assistant(f"{task.id} is done."))


def review(work: WorkHandle, reviewer: str, objection: str = "") -> None:
    session = work.delegate(reviewer, agent="reviewer")
    session.append(Message.user(work.briefing()), Message.assistant(objection or "Approved."))
    reopen = ["T2"] if objection else []
    work.review(reviewer, approved=not objection, reason=objection, reopen=reopen)


def main(folder: Path) -> None:
    (folder / "edits.txt").touch()
    with open_ledger(folder) as ledger:
        plan(ledger)
        ledger.create("orchestrator", work=WORK)

    killed = subprocess.run([sys.executable, __file__, "--until-killed", folder], check=False)
    assert killed.returncode == -signal.SIGKILL

    with open_ledger(folder) as ledger:
        work, session = ledger.work(WORK), ledger.resume("orchestrator")
        assert [task.state for task in work.state.open_tasks] == ["in_progress", "pending"]
        orchestrate(work, session, folder)
        assert session.compact(keep_turns=1)
        assert "Delegated T2" in session.context()[0].text  # Written by code, after the summary.

        review(work, "F1")
        review(work, "F2", objection="The 429 has no Retry-After header.")
        session = session.handoff()
        assert "Retry-After" in session.injected[0]
        orchestrate(work, session, folder)  # The builder has T2 back, in the same session.
        for reviewer in REVIEWERS:  # That change voided the approval from F1.
            review(work, reviewer)
        work.finish()

        edited = [line.split()[0] for line in (folder / "edits.txt").read_text().splitlines()]
        print(f"Edited {', '.join(edited)}; the work is {work.state.status}.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--until-killed"]:
        with open_ledger(Path(sys.argv[2])) as doomed:
            orchestrate(doomed.work(WORK), doomed.resume("orchestrator"), Path(sys.argv[2]), "T2")
    else:
        with TemporaryDirectory() as temporary:
            main(Path(temporary))
