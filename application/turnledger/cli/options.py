"""What the commands share: the store that they act on, and the options that recur."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from turnledger import InvalidArgument, Ledger, MiniLM, Replay, SessionHandle
from turnledger.extend import Projection

DEFAULT_STORE = "sqlite:///.turnledger/ledger.db"

Id = Annotated[str, typer.Argument(metavar="ID", help="A session's id, or a unique start of it.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
User = Annotated[str | None, typer.Option(metavar="NAME", help="The user whose sessions they are.")]
WorkName = Annotated[str | None, typer.Option(metavar="NAME", help="A work's whole name.")]
LabelList = Annotated[
    list[str] | None, typer.Option("--label", metavar="NAME[=VALUE]", help="May be repeated.")
]
Since = Annotated[str | None, typer.Option(metavar="TIME", help="ISO 8601; UTC unless it says.")]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="ISO 8601; UTC unless it says.")]
NewId = Annotated[str | None, typer.Argument(metavar="[NEW_ID]", help="Random if left out.")]
At = Annotated[str | None, typer.Option(metavar="VERSION|TIME", help="As it stood at that moment.")]
Cursor = Annotated[str | None, typer.Option(help="Go on from an earlier page.")]


@dataclass(frozen=True)
class Target:
    store: str
    tenant: str
    views: str | None
    actor: str | None
    embedder: str | None = None
    search_tool_output: bool = False

    def open(self, *, create: bool, projections: Iterable[Projection] = ()) -> Ledger:
        folder = None if self.embedder == "minilm" else self.embedder
        return Ledger(
            self.store,
            tenant=self.tenant,
            views=self.views,
            create=create,
            projections=projections,
            embedder=MiniLM(folder=folder) if self.embedder else None,
            search_tool_output=self.search_tool_output,
        )

    def scoped(self, ledger: Ledger, *, user: str | None, actor: str | None = None) -> Ledger:
        """`actor` is named unless --actor gave another."""
        ledger = ledger if user is None else ledger.for_user(user)
        actor = actor if self.actor is None else self.actor
        return ledger if actor is None else ledger.acting_as(actor)


def open_ledger(
    context: typer.Context,
    *,
    create: bool = False,
    user: str | None = None,
    actor: str | None = None,
) -> Ledger:
    """Only a command that starts a session may create the store."""
    target: Target = context.obj
    ledger = target.open(create=create)
    context.call_on_close(ledger.close)
    return target.scoped(ledger, user=user, actor=actor)


def full_id(ledger: Ledger, typed: str) -> str:
    """An id that matches nothing is passed on, for the command itself to report."""
    if ledger.exists(typed):
        return typed
    matches = [session.id for session in ledger.sessions(prefix=typed, limit=6)]
    if len(matches) > 1:
        listed = ", ".join(matches[:5]) + (" and more" if len(matches) > 5 else "")
        raise InvalidArgument(f"{typed} could be {listed}. Type more of the id.")
    return matches[0] if matches else typed


def open_session(context: typer.Context, typed: str) -> SessionHandle:
    ledger = open_ledger(context)
    return ledger.session(full_id(ledger, typed))


def replay_at(ledger: Ledger, id: str, moment: str | None) -> Replay:
    return ledger.replay(id, **moment_from(moment))


def moment_from(moment: str | None) -> dict[str, Any]:
    """A whole number is a version, and anything else a time."""
    if moment is not None and re.fullmatch(r"-?[0-9]{1,18}", moment):
        return {"version": int(moment)}
    return {"at": moment}


def may_hold_secret(url: str) -> bool:
    """It does not parse the URL, because a password that was not escaped could mislead that."""
    return not url.startswith(("sqlite:", "jsonl:")) and ("@" in url or "?" in url)


def labels_from(pairs: list[str] | None) -> dict[str, str]:
    return {name: value for name, _, value in (pair.partition("=") for pair in pairs or ())}


def text_from(argument: str) -> str:
    """`-` stands for standard input."""
    if argument != "-":
        return argument
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"Standard input is not UTF-8 (byte {error.start}).") from None
