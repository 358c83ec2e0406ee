"""A crash, a hold, a compaction and an audit, on the public API alone."""

import os
import shlex
import shutil
import subprocess
import sys
import textwrap
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from turnledger import (
    InvalidArgument,
    Ledger,
    LedgerError,
    Message,
    SessionExists,
    SessionHandle,
    SessionHeld,
)
from turnledger.cli.demo import inquiry, regression
from turnledger.cli.options import DEFAULT_STORE, Target, open_ledger, url_for
from turnledger.cli.output import say
from turnledger.text.escape import counted

_DETAIL = "KX-4471"


def demo(context: typer.Context) -> None:
    """Kill an agent during a tool call, recover it and audit it. Needs no key and no network."""
    target: Target = context.obj
    if target.store.startswith("memory:"):
        raise InvalidArgument("The demo has two processes, so it needs a store on disk.")
    ledger = open_ledger(context, create=True)
    id = _new_session(ledger)
    with TemporaryDirectory() as bank:
        _crash(target, id, Path(bank))
        session = _recover(ledger.acting_as("on-call"), id, Path(bank))
    _compact(ledger, session)
    _inquire(ledger, session)
    _replay(ledger, session)
    _audit(ledger, session)
    _suggest(target, session)


def _new_session(ledger: Ledger) -> str:
    for number in count(1):
        if ledger.work(inquiry.work_of(f"demo-{number}")).version:
            continue  # That run's first session has been erased, and the rest of it remains.
        with suppress(SessionExists):
            return ledger.create(f"demo-{number}", user="demo-customer", labels=["demo"]).id
    raise AssertionError("count() has no end.")


def _crash(target: Target, id: str, bank: Path) -> None:
    _step("1. An agent calls its refund tool, and is killed before the result is recorded")
    arguments = [target.tenant, id, str(bank)]
    # -P keeps the working directory, and any module that happens to be in it, off the path.
    command = [sys.executable, "-P", "-m", "turnledger.cli.demo.crash", *arguments]
    hidden = {**os.environ, "TURNLEDGER_STORE": target.store}  # Arguments show in `ps`.
    hidden["TURNLEDGER_KEYRING"] = target.keyring_url or ""
    hidden["TURNLEDGER_FEATURE_DIR"] = target.feature_dir or ""
    with subprocess.Popen(
        command, env=hidden, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as agent:
        reached_tool = agent.stdout and agent.stdout.readline()
        agent.kill()
    if not reached_tool:
        raise LedgerError(
            "The demo's agent stopped before it reached its tool. Its error is above."
        )
    _tell(f"Killed process {agent.pid} (exit status {agent.returncode}).")


def _recover(ledger: Ledger, id: str, bank: Path) -> SessionHandle:
    _step("2. Resuming neither forgets the call nor runs it again")
    try:
        ledger.resume(id)
    except SessionHeld as held:
        _tell(str(held))
        [call] = held.open_calls
    else:
        raise LedgerError(f"Session {id} should have been held, and was not.")

    _step("3. The call's key finds the payment at the bank, so we record what happened")
    outcome = (bank / call.key).read_text()
    ledger.session(id).resolve(call, result=outcome)
    session = ledger.resume(id)
    session.append(Message.assistant("Done. The money is on its way back to your card."))
    payments = counted(len(list(bank.iterdir())), "payment")
    _tell(f"{call.key}: {outcome}\nThe bank made {payments}. The session is {session.status}.")
    return session


def _compact(ledger: Ledger, session: SessionHandle) -> None:
    _step("4. Compaction shrinks the context and deletes nothing")
    before = session.version
    live = len(session.context())
    session.compact(keep_turns=1)
    _tell(f"{live} live messages became {len(session.context())}. The summary:")
    _tell(next(message.text for message in session.context() if message.role == "summary"), 5)

    _step("5. Search finds a detail that the summary left out")
    hit = ledger.search("which batch was faulty?", session_id=session.id)[0]
    _tell(f"Is {_DETAIL} in the live context? {_mentions(session.context())}")
    _tell(f'"which batch was faulty?" finds version {hit.version}: {hit.text}')

    _step("6. Replay shows what the model would have seen just before the compaction")
    past = ledger.replay(session.id, version=before)
    request = past.render("anthropic")["messages"]
    _tell(
        f"Version {before} renders as an Anthropic request of {counted(len(request), 'message')}."
    )
    _tell(f"Is {_DETAIL} in that context? {_mentions(past.context())}")


def _inquire(ledger: Ledger, session: SessionHandle) -> None:
    _step("7. A second agent looks into the batch, with a scripted model behind the guard")
    first, second = inquiry.run(ledger, session.id)
    calls, info = ledger.calls(first), ledger.info(first)
    clips = counted(len(ledger.events(session_id=first, type="clipped")), "clip")
    _tell(
        f"{first} made {counted(len(calls), 'model call')} in a window of {calls[0].window:,} "
        f"tokens, with {clips} and {counted(info.compactions, 'compaction')}.\n"
        f"It recorded what it found, delegated a task, and handed off to {second}."
    )


def _replay(ledger: Ledger, session: SessionHandle) -> None:
    _step("8. That session's export is a regression test, with no model and no tool")
    with TemporaryDirectory() as folder:
        path = Path(folder, "inquiry.jsonl")
        path.write_bytes(b"".join(ledger.export(session_id=f"{session.id}-inquiry")))
        _tell(regression.verdict(path, session.id, inquiry.PROMPT))
        _tell('With "data" changed to "rumour" in the system prompt:')
        _tell(regression.verdict(path, session.id, inquiry.PROMPT.replace("data", "rumour")), 5)


def _audit(ledger: Ledger, session: SessionHandle) -> None:
    _step("9. The views rebuild from the log, and the log verifies")
    listed = ledger.info(session.id)
    views = ", ".join(view.name for view in ledger.rebuild())
    _tell(f"Rebuilt {views}. Same answer as before? {_yes(ledger.info(session.id) == listed)}")
    report = ledger.verify()
    _tell(
        f"Verified {counted(report.events, 'event')}: {counted(len(report.problems), 'problem')}."
    )
    if not report.ok:
        raise typer.Exit(4)


def _suggest(target: Target, session: SessionHandle) -> None:
    # Only a file's URL is shown. Any other may hold a password.
    shown = target.store if target.store.startswith(("sqlite:", "jsonl:")) else "URL"
    program = "turnledger" if shutil.which("turnledger") or not _is_script() else sys.argv[0]
    start = [program]
    start += (
        []
        if target.store == url_for(os.environ.get("TURNLEDGER_STORE", DEFAULT_STORE))
        else ["--store", shown]
    )
    start += [] if target.tenant == "default" else ["--tenant", target.tenant]
    start += target.feature_options()
    _step("To see it all in a browser, with the web extra installed:")
    _tell(shlex.join([*start, "serve"]))
    _step(f"The sessions are in {'the store' if shown == 'URL' else shown}. Try:")
    before = str(session.version - 1)
    for command in (
        ["list"],
        ["show", session.id, "--all"],
        ["show", session.id, "--at", before, "--format", "openai-chat"],
        ["diff", session.id, "--from", before],
        ["events", session.id],
        ["search", "cracked tank"],
        ["verify"],
    ):
        _tell(shlex.join(start + command))


def _is_script() -> bool:
    return Path(sys.argv[0]).stem == "turnledger"


def _mentions(messages: list[Message]) -> str:
    return _yes(any(_DETAIL in message.text for message in messages))


def _yes(true: bool) -> str:
    return "Yes." if true else "No."


def _step(heading: str) -> None:
    say(f"\n{heading}", "bold")


def _tell(text: str, indent: int = 3) -> None:
    say(textwrap.indent(text, " " * indent))
