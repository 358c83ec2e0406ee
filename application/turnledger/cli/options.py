"""What the commands share: the store that they act on, and the options that recur."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import typer

from turnledger import InvalidArgument, Ledger, MiniLM, Replay, SessionHandle, StoreNotFound
from turnledger.cli import default_stores
from turnledger.cli.default_stores import DEFAULT_STORE, PER_USER
from turnledger.cli.ids import whole_id
from turnledger.cli.tenants import warn_of_mistaken_tenant
from turnledger.extend import Projection

Id = Annotated[str, typer.Argument(metavar="ID", help="A session's id, or a unique start of it.")]
WholeId = Annotated[str, typer.Argument(metavar="ID", help="A session's whole id.")]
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
    named_store: str | None
    named_tenant: str | None
    views: str | None
    actor: str | None
    embedder: str | None = None
    search_tool_output: bool = False

    @property
    def store(self) -> str:
        named = self.named_store
        return DEFAULT_STORE if named is None else default_stores.url_for(named)

    @property
    def tenant(self) -> str:
        return "default" if self.named_tenant is None else self.named_tenant

    def for_agent(self) -> Self:
        """An agent runs in every project, so it starts no store in one. It uses one it finds."""
        if self.named_store is None and not default_stores.exists(DEFAULT_STORE):
            return replace(self, named_store=PER_USER)
        return self

    def open(self, *, create: bool, projections: Iterable[Projection] = ()) -> Ledger:
        default_stores.keep_out_of_git(self.store, create=create)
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
    id: str | None = None,
    check_tenant: bool = True,
) -> Ledger:
    """Only a command that starts a session may create the store.

    Finding the session `id` is the cheapest proof that the tenant is not empty.
    """
    target: Target = context.obj
    try:
        ledger = target.open(create=create)
    except StoreNotFound as error:
        if target.named_store is None and default_stores.exists(PER_USER):
            raise StoreNotFound(
                f"{error} For what `hook` and `mcp` have saved, add --store {PER_USER}."
            ) from None
        raise
    context.call_on_close(ledger.close)
    if check_tenant and not (id and ledger.exists(id)):
        warn_of_mistaken_tenant(ledger, user=user)
    return target.scoped(ledger, user=user, actor=actor)


def open_session(context: typer.Context, id: str) -> SessionHandle:
    """For a command that writes, so the id is whole."""
    ledger = open_ledger(context, id=id)
    return ledger.session(whole_id(ledger, id))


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
