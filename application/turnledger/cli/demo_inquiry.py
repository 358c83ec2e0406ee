"""The demo's second agent. It shows the guard, knowledge, work and a handoff."""

from turnledger import ContextGuard, Ledger, Message, SessionHandle
from turnledger.cli import demo_script as script

_GUARD = ContextGuard(window=4000, keep_turns=1, summarizer=lambda request: script.SUMMARY)


def work_of(run_id: str) -> str:
    return f"{run_id}-recall"


def run(ledger: Ledger, run_id: str) -> tuple[str, str]:
    """Return the ids of the session, and of the one that it hands off to."""
    ledger, model = ledger.acting_as("quality-agent"), script.Model()
    work = ledger.work(work_of(run_id), user="demo-staff")
    work.draft("requirements", "Reach every owner of a faulty tank before it leaks.")
    work.plan(
        "Find and replace the faulty water tanks",
        tasks=script.TASKS,
        dependencies={"T2": ["T1"], "T3": ["T2"]},
        acceptance={"T3": "Every owner has been offered a refund or a new tank"},
        reviewers=["safety"],
    )
    session = ledger.create(
        f"{run_id}-inquiry",
        user="demo-staff",
        title="Why are espresso machine tanks cracking?",
        labels=["demo"],
        work=work.name,
    )
    session.append(Message.system("You are a shop's quality agent. Check claims against data."))
    session.inject(f"Support has refunded order 17 for a cracked tank, in session {run_id}.")
    work.start("T1", agent="quality-agent")
    for question in script.QUESTIONS[:2]:
        _turn(session, model, question)
    finding = "Mould 3 ran 14 °C too cold for batch KX-4471, so its tanks are brittle."
    session.remember(finding, area="tanks", cites=session.context()[-1], shared=True)
    work.complete("T1", evidence=finding)

    for question in script.QUESTIONS[2:4]:
        _turn(session, model, question)
    session.remember(
        "Recall batch KX-4471, and no other.",
        kind="decision",
        area="tanks",
        why="The other batches fail at the usual rate.",
        cites=session.context()[-2:],
    )
    work.start("T2", agent="writer")
    writer = work.delegate("T2", agent="writer")
    _turn(writer, model, script.QUESTIONS[4])
    work.complete("T2", evidence="The letter is drafted.")
    session.checkpoint(
        goal="Replace the faulty tanks",
        completed=["Find the cause", "Draft the letter"],
        in_progress=["Send the letter to 412 owners"],
    )

    successor = session.handoff(f"{run_id}-mailing")
    successor.retitle("Send the recall letter")
    work.start("T3", agent="quality-agent")
    successor.append(Message.user(script.QUESTIONS[5]))
    _ask(successor, model)
    successor.request_approval(successor.open_calls[0], reason="It writes to 412 customers.")
    return session.id, successor.id


def _turn(session: SessionHandle, model: script.Model, question: str) -> None:
    session.append(Message.user(question))
    _ask(session, model)
    while session.open_calls:
        for call in session.open_calls:
            session.start_call(call)
            session.append(script.result_of(call))
        _ask(session, model)


def _ask(session: SessionHandle, model: script.Model) -> None:
    _GUARD.call(
        session, model, format="anthropic", model="scripted", max_tokens=400, tools=script.TOOLS
    )
