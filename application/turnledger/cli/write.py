"""Commands that write to one session."""

import json
import shlex
from enum import StrEnum
from typing import Annotated

import typer

from turnledger import InvalidArgument, InvalidMessage, Message, SessionHandle
from turnledger.cli import options
from turnledger.cli.options import (
    NewId,
    WholeId,
    labels_from,
    open_ledger,
    open_session,
    text_from,
    whole_id,
)
from turnledger.cli.output import note, say
from turnledger.text.escape import counted, one_line

Title = Annotated[str | None, typer.Option(help="By default, the first request.")]


class Speaker(StrEnum):
    user = "user"
    assistant = "assistant"
    system = "system"
    context = "context"


def new(
    context: typer.Context,
    id: NewId = None,
    user: options.User = None,
    title: Title = None,
    label: options.LabelList = None,
    work: options.WorkName = None,
) -> None:
    """Start a session, and print its id."""
    ledger = open_ledger(context, create=True)
    say(ledger.create(id, user=user, title=title, labels=labels_from(label), work=work).id)


def append(
    context: typer.Context,
    id: WholeId,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="Or - to read standard input.")],
    role: Annotated[
        Speaker | None,
        typer.Option(help="user by default. context is held for the next user message."),
    ] = None,
    format: Annotated[
        str | None, typer.Option(help="TEXT is JSON: anthropic, openai-chat or openai-responses.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="Repeating a key adds nothing.")] = None,
) -> None:
    """Add a message, and print the session's version."""
    if role and format is not None:
        raise typer.BadParameter("with --format, the JSON gives the roles, so leave out --role")
    text, session = text_from(text), open_session(context, id)
    if format is not None:
        receipt = session.append(*Message.parse(format, _json(text)), key=key)
    elif role is Speaker.context:
        receipt = session.inject(text, key=key)
    else:
        receipt = session.append(getattr(Message, role or Speaker.user)(text), key=key)
    if receipt.duplicate:
        note("That key was already recorded, so nothing was added.")
    say(str(receipt.version))


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidMessage(f"With --format, TEXT must be JSON: {error}.") from None


def resolve(
    context: typer.Context,
    id: WholeId,
    call: Annotated[
        str | None,
        typer.Argument(
            metavar="[CALL]", help="An id or key. A result needs one if several are open."
        ),
    ] = None,
    unknown: Annotated[bool, typer.Option("--unknown", help="Nobody knows if it ran.")] = False,
    result: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What it returned, or - for standard input.")
    ] = None,
    error: Annotated[bool, typer.Option("--error", help="The result is a failure.")] = False,
) -> None:
    """Record how an open tool call ended."""
    if unknown == (result is not None) or (unknown and error):
        raise typer.BadParameter("give either --unknown or --result TEXT")
    ledger, text = open_ledger(context, id=id), None if result is None else text_from(result)
    session = ledger.session(whole_id(ledger, id))
    calls = _meant(session, unknown) if call is None else [(call, call)]
    for key, name in calls:
        version = session.version
        session.resolve(key, result=text, is_error=error)
        what = "outcome unknown" if unknown else "result"
        note(
            f"{name}: {what} {'recorded' if session.version > version else 'was already recorded'}."
        )
    if not calls and session.open_calls:
        ledger.resume(session.id)  # It raises the hold, which says how to record a decision.
    elif not calls:
        note(f"Session {session.id} has no open call.")
    elif session.open_calls:
        note(f"Still open: {', '.join(call.id for call in session.open_calls)}.")


def _meant(session: SessionHandle, unknown: bool) -> list[tuple[str, str]]:
    """The key and id of each call that is meant when none is named."""
    calls = session.open_calls
    if unknown:  # One that awaits approval is known not to have run.
        calls = [call for call in calls if call.state != "waiting"]
    elif not calls:
        raise InvalidArgument(
            f"Session {session.id} has no open call, so nothing was recorded. "
            "To correct an unknown outcome, name its call."
        )
    elif len(calls) > 1:
        raise InvalidArgument(
            f"Session {session.id} has {len(calls)} open calls, and a result answers one: "
            f"{one_line('; '.join(map(str, calls)))}.\nName it:  "
            f"{shlex.join(['turnledger', 'resolve', session.id])} CALL --result TEXT"
        )
    return [(call.key, call.id) for call in calls]


def decide(
    context: typer.Context,
    id: WholeId,
    call: Annotated[str, typer.Argument(metavar="CALL", help="An id or key.")],
    approve: Annotated[bool, typer.Option("--approve", help="The host may run it.")] = False,
    deny: Annotated[bool, typer.Option("--deny", help="It must not run.")] = False,
    reason: Annotated[str, typer.Option(help="The model is told why it was denied.")] = "",
) -> None:
    """Approve or deny a tool call. The first decision stands."""
    if approve == deny:
        raise typer.BadParameter("give either --approve or --deny")
    open_session(context, id).decide(call, approved=approve, reason=reason)
    note(one_line(f"{call}: {'approved' if approve else 'denied'}."))


def compact(
    context: typer.Context,
    id: WholeId,
    keep_turns: Annotated[int, typer.Option(min=0, help="Recent turns to keep whole.")] = 4,
    summary: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Your own summary, or - for standard input.")
    ] = None,
) -> None:
    """Replace older turns with a summary. The history keeps them."""
    session, text = open_session(context, id), None if summary is None else text_from(summary)
    before = len(session.context())
    receipt = session.compact(None if text is None else lambda _: text, keep_turns=keep_turns)
    if receipt is None:
        note(f"There is nothing to compact before the last {counted(keep_turns, 'turn')}.")
    else:
        note(f"Compacted {before} live messages to {len(session.context())}.")
        say(str(receipt.version))


def fork(
    context: typer.Context,
    id: WholeId,
    new_id: NewId = None,
    at: Annotated[
        str | None, typer.Option(metavar="VERSION|TIME", help="By default, the latest version.")
    ] = None,
    title: Title = None,
    label: options.LabelList = None,
) -> None:
    """Start a session from a moment in another, and print its id."""
    ledger = open_ledger(context, id=id)
    session = ledger.session(whole_id(ledger, id))
    version = options.replay_at(ledger, session.id, at).version
    say(session.fork(new_id, version=version, title=title, labels=labels_from(label)).id)


def archive(
    context: typer.Context,
    id: WholeId,
    reason: Annotated[str, typer.Option(help="Recorded with the event.")] = "",
) -> None:
    """Close a session for good. It still reads, replays and forks."""
    session = open_session(context, id)
    session.archive(reason=reason)
    note(f"Session {session.id} is archived.")
