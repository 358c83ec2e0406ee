"""What the commands share: the store that they act on, and the options that recur."""

import os
import re
import sys
from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import typer

from turnledger import (
    InvalidArgument,
    Keyring,
    KeyringError,
    Ledger,
    MiniLM,
    Replay,
    SessionErased,
    SessionHandle,
    SessionNotFound,
    StoreError,
    StoreNotFound,
)
from turnledger.cli import features
from turnledger.cli.output import MOST_LISTED, listed, note
from turnledger.extend import Feature, Projection
from turnledger.operations import verify
from turnledger.text.escape import one_line
from turnledger_infrastructure.private_files import make_folder, replacing
from turnledger_infrastructure.stores.base import is_only_looking
from turnledger_infrastructure.stores.urls import path_in

_FOLDER, _FILE = ".turnledger", "ledger.db"

DEFAULT_STORE = f"sqlite:///{_FOLDER}/{_FILE}"
MASTER_KEY = "TURNLEDGER_MASTER_KEY"
PER_USER = "per-user"
"""It stands for the URL of the store in this account's data folder."""


def url_for(store: str) -> str:
    if store != PER_USER:
        return store
    path = (_per_user_folder() / _FILE).as_posix()
    return f"sqlite:///{path.replace('%', '%25').replace('?', '%3F')}"


def exists(store: str) -> bool:
    with suppress(OSError):
        return path_in(url_for(store)).exists()
    return False


def keep_out_of_git(url: str, *, create: bool) -> None:
    """It goes by the folder, because a hook's settings name a default store by its full path."""
    if is_only_looking() or not url.startswith(("sqlite:", "jsonl:")):
        return
    folder = path_in(url).parent
    if folder.name != _FOLDER and folder != _per_user_folder():
        return
    # A folder that cannot be written may still be read, and the store reports any other fault.
    with suppress(OSError):
        if create:
            make_folder(folder)
        if not (ignore := folder / ".gitignore").exists():
            with replacing(ignore) as file:
                file.write(b"# This folder holds conversations.\n*\n")


def _per_user_folder() -> Path:
    usual = {"darwin": "~/Library/Application Support", "win32": "~/AppData/Local"}
    chosen = Path(os.environ.get("XDG_DATA_HOME", ""))
    # Path.expanduser raises for an account that has no home.
    data = os.path.expanduser(usual.get(sys.platform, "~/.local/share"))  # noqa: PTH111
    return (chosen if chosen.is_absolute() else Path(data)) / "turnledger"


def full_id(ledger: Ledger, typed: str) -> str:
    """An id that was erased or matches nothing is passed on, for the command itself to report."""
    matches = _longer_ids(ledger, typed)
    if len(matches) > 1:
        raise InvalidArgument(f"{typed} could be {listed(matches)}. Type more of the id.")
    return matches[0] if matches else typed


def whole_id(ledger: Ledger, typed: str) -> str:
    """For what writes or exports, where a guess could reach another person's session."""
    if matches := _longer_ids(ledger, typed):
        raise SessionNotFound(
            f"Tenant {ledger.tenant} has no session {typed}, and this command takes a whole id. "
            f"Did you mean {listed(matches)}?"
        )
    return typed


def was_erased(ledger: Ledger, id: str) -> bool:
    try:
        if not ledger.exists(id):
            ledger.replay(id)
    except SessionNotFound as error:
        return isinstance(error, SessionErased)
    return False


def _longer_ids(ledger: Ledger, typed: str) -> list[str]:
    if ledger.exists(typed) or was_erased(ledger, typed):
        return []
    return [session.id for session in ledger.sessions(prefix=typed, limit=MOST_LISTED + 1)]


def mistaken_tenant(ledger: Ledger, *, user: str | None = None) -> str | None:
    """What to say, if this tenant is empty and others are not. One `user` is not told which."""
    others = verify.tenants_instead(ledger._scope)
    if not others:
        return None
    names = "other tenants" if user is not None else f"these tenants: {listed(others)}"
    return one_line(
        f"Tenant {ledger.tenant} holds nothing, but the store has {names}. "
        "Choose one with --tenant."
    )


def warn_of_mistaken_tenant(ledger: Ledger, *, user: str | None = None) -> None:
    with suppress(StoreError):  # The command may not need what could not be read.
        if mistake := mistaken_tenant(ledger, user=user):
            note(f"Warning: {mistake}")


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
    feature_names: tuple[str, ...] = ()
    feature_dir: str | None = None
    keyring_url: str | None = None

    @property
    def store(self) -> str:
        named = self.named_store
        return DEFAULT_STORE if named is None else url_for(named)

    @property
    def tenant(self) -> str:
        return "default" if self.named_tenant is None else self.named_tenant

    def for_agent(self) -> Self:
        """An agent runs in every project, so it starts no store in one. It uses one it finds."""
        if self.named_store is None and not exists(DEFAULT_STORE):
            return replace(self, named_store=PER_USER)
        return self

    def features(self) -> list[Feature]:
        return features.load(self.feature_names, self.feature_dir)

    def feature_options(self) -> list[str]:
        """For a command that will run elsewhere, where a module of that name is somebody else's."""
        words = [word for name in self.feature_names for word in ("--feature", name)]
        return words and [*words, "--feature-dir", str(Path(self.feature_dir or "").absolute())]

    def keyring(self) -> Keyring | None:
        """A master key with no keyring would leave a new store plain, against its owner's wish."""
        if self.keyring_url:
            return Keyring(self.keyring_url, master=master_keys(self.feature_dir))
        if os.environ.get(MASTER_KEY):
            raise KeyringError(f"{MASTER_KEY} is set, but no keyring. Set TURNLEDGER_KEYRING too.")
        return None

    def open(
        self, *, create: bool, projections: Iterable[Projection] = (), plain: bool = False
    ) -> Ledger:
        theirs = self.features()
        keep_out_of_git(self.store, create=create)
        folder = None if self.embedder == "minilm" else self.embedder
        return Ledger(
            self.store,
            tenant=self.tenant,
            views=self.views,
            keyring=None if plain else self.keyring(),
            create=create,
            features=theirs,
            projections=projections,
            embedder=MiniLM(folder=folder) if self.embedder else None,
            search_tool_output=self.search_tool_output,
        )

    def scoped(self, ledger: Ledger, *, user: str | None, actor: str | None = None) -> Ledger:
        """`actor` is named unless --actor gave another."""
        ledger = ledger if user is None else ledger.for_user(user)
        actor = actor if self.actor is None else self.actor
        return ledger if actor is None else ledger.acting_as(actor)


def master_keys(folder: str | None) -> list[Any]:
    """They come from no option, which `ps` would show, and no error repeats one."""
    if not (given := os.environ.get(MASTER_KEY, "").replace(",", " ").split()):
        raise KeyringError(
            f"A keyring needs its master key. Set {MASTER_KEY}, or make both with "
            "`turnledger keys init`."
        )
    return [_master_key(each, folder) for each in given]


def _master_key(text: str, folder: str | None) -> object:
    if features.names_an_object(text):
        return features.key_service(text, folder)
    if not re.fullmatch("[A-Za-z0-9+/]{43}=", text):
        raise KeyringError(
            f"{MASTER_KEY} must be 32 bytes in base64, as `turnledger keys` prints them, or the "
            "MODULE:NAME of a key service."
        )
    return b64decode(text)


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
        if target.named_store is None and exists(PER_USER):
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
