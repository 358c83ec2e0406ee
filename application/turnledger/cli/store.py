"""Commands that look after a store: recovery, copies, views and health."""

import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Annotated

import msgspec
import typer

from turnledger import (
    KeyringError,
    Ledger,
    Recovery,
    StoreError,
    StoreNotFound,
    Unsupported,
    ViewStatus,
    rebuild_order,
)
from turnledger.cli import features
from turnledger.cli import output as out
from turnledger.cli.options import AsJson, Id, Target, full_id, open_ledger, whole_id
from turnledger.extend import Projection
from turnledger.text.escape import counted, one_line
from turnledger_infrastructure.stores.base import only_looking


def recover(
    context: typer.Context,
    id: Id,
    salvage: Annotated[bool, typer.Option("--salvage", help="Fork the sound part.")] = False,
    new_id: Annotated[str | None, typer.Option(metavar="ID", help="Random if left out.")] = None,
    as_json: AsJson = False,
) -> None:
    """Explain a quarantine, and salvage what came before the damage. It edits nothing."""
    ledger = open_ledger(context, id=id)
    id = whole_id(ledger, id) if salvage else full_id(ledger, id)
    found = ledger.recover(id, salvage=salvage, new_id=new_id)
    if as_json:
        problem = found.problem and out.problem_json(found.problem)
        out.print_json(msgspec.structs.asdict(found) | {"problem": problem})
    else:
        for line in _explain(found):
            out.say(one_line(line))
    if found.problem and not found.salvaged:
        raise typer.Exit(4)


def _explain(found: Recovery) -> Iterator[str]:
    if found.problem is None:
        yield f"Session {found.session_id} is not damaged."
        return
    yield str(found.problem)
    if not found.sound_until:
        yield "Nothing before that can be salvaged. Restore a backup."
        return
    yield (
        f"Versions 1 to {found.sound_until} are sound. A salvage leaves out the "
        f"{counted(found.lost, 'event')} after them, and any tool call there may have run."
    )
    for call in found.open_calls:
        yield f"Open at that point: {call}."
    command = shlex.join(["turnledger", "recover", found.session_id, "--salvage"])
    yield f"Salvaged into {found.salvaged}." if found.salvaged else f"To salvage them: {command}"


def copy(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="SRC", help="A store's URL.")],
    destination: Annotated[str, typer.Argument(metavar="DST", help="Made if it is missing.")],
    decrypt: Annotated[
        bool, typer.Option("--decrypt", help="Use the keyring for SRC alone, and leave DST plain.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Copy every tenant to another store, with the same hashes. Run it again to go on.

    With a keyring, the copy is encrypted, whether or not its source is.
    """
    with (
        _source(context.obj, source) as old,
        _bare(context.obj, destination).open(create=True, plain=decrypt) as new,
        out.progress("Copying") as report,
    ):
        copied = old.copy_to(new, all_tenants=True, progress=report)
    if as_json:
        lists = {
            name: list(map(out.problem_json, getattr(copied, name)))
            for name in ("damaged", "conflicts")
        }
        out.print_json({"ok": copied.ok, "events": copied.events, **lists})
    else:
        out.say(f"Copied and verified {counted(copied.events, 'new event')}.")
    for problem in copied.damaged:
        out.note(one_line(f"Not copied: {problem}"))
    for problem in copied.conflicts:
        out.note(
            one_line(f"Not copied: {problem.stream}, version {problem.version}: {problem.reason}.")
        )
    if not copied.ok:
        raise typer.Exit(4 if copied.damaged else 1)


def _source(target: Target, store: str) -> Ledger:
    with suppress(KeyringError):
        return _bare(target, store).open(create=False, plain=True)
    return _bare(target, store).open(create=False)


def _bare(target: Target, store: str) -> Target:
    """Of the options, only the features and the keyring hold for both stores."""
    unset = Target(store, None, None, None, keyring_url=target.keyring_url)
    return replace(unset, feature_names=target.feature_names, feature_dir=target.feature_dir)


def _open_store(context: typer.Context) -> Ledger:
    """For a command about the whole store, to which the default tenant is nothing."""
    return open_ledger(context, check_tenant=context.obj.named_tenant is not None)


def project(
    context: typer.Context,
    follow: Annotated[bool, typer.Option("--follow", help="Keep going until stopped.")] = False,
    interval: Annotated[float, typer.Option(min=0.01, max=86400, metavar="SECONDS")] = 0.5,
    as_json: AsJson = False,
) -> None:
    """Bring the views up to date, so that queries need not."""
    ledger = _open_store(context)
    if not follow:
        views = ledger.project()
        out.print_json(views) if as_json else out.print_views(views)
        raise typer.Exit(1 if any(view.error for view in views) else 0)
    shown: dict[str, ViewStatus] = {}
    with _stop_requests() as stops:
        while not stops:
            with _outlasting_outages():
                behind = {view.name: view.lag for view in ledger.views()}
                for view in ledger.project():
                    if shown.get(view.name) != view:
                        _report(view, behind[view.name], as_json)
                    shown[view.name] = view
            due = time.monotonic() + interval
            while not stops and (left := due - time.monotonic()) > 0:
                time.sleep(min(left, 0.1))


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are only noted, since an exception could land anywhere in a transaction.

    A second one ends the process at once, which the views survive as they do a crash.
    """
    stops, signals = list[int](), (signal.SIGINT, signal.SIGTERM)

    def note(number: int, frame: object) -> None:
        stops.append(number)
        for each in signals:
            signal.signal(each, signal.SIG_DFL)

    before = {each: signal.signal(each, note) for each in signals}
    try:
        yield stops
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


@contextmanager
def _outlasting_outages() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        if not error.retryable:
            raise
        out.note(f"Warning: {error}")


def _report(view: ViewStatus, was_behind: int, as_json: bool) -> None:
    line = f"{view.name}: position {view.position}, lag {view.lag} (was {was_behind})"
    text = f"{line}, {view.error}" if view.error else line
    print(msgspec.json.encode(view).decode() if as_json else text, flush=True)


def health(context: typer.Context, as_json: AsJson = False) -> None:
    """Report the schema, the head, each view's lag and error, and unfinished erasures."""
    found = _open_store(context).health()
    if as_json:
        out.print_json({"ok": found.ok, **msgspec.structs.asdict(found)})
    else:
        out.say(f"Schema {found.schema_version}, head at position {found.head}.")
        out.say(f"Unfinished erasures: {found.unfinished_erasures}.")
        out.print_views(found.views)
    for warning in found.warnings:
        out.note(f"Warning: {warning}")
    if not found.ok:
        raise typer.Exit(1)


def rebuild(
    context: typer.Context,
    view: Annotated[
        str | None,
        typer.Argument(metavar="[VIEW]", help="By default, all of them."),
    ] = None,
    order: Annotated[
        bool, typer.Option("--order", help="First rebuild a JSONL store's order file.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Build the views afresh from the log."""
    if order:
        out.note(f"The order file now ends at position {rebuild_order(context.obj.store)}.")
    rebuilt = _open_store(context).rebuild(view)
    if as_json:
        out.print_json(rebuilt)
        return
    for status in rebuilt:
        out.say(f"Rebuilt {status.name} from {counted(status.position, 'event')}.")


_LOG = "the log"


def migrate(
    context: typer.Context,
    check: Annotated[
        bool, typer.Option("--check", help="Make nothing, and fail if anything is missing.")
    ] = False,
    projection: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE:NAME", help="A projection of your own. May be repeated."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make the tables of the log and the views, so that a role without DDL rights can run."""
    named = [features.projection(name, context.obj.feature_dir) for name in projection or ()]
    missing = _migrate(context.obj, named, check)
    if as_json:
        out.print_json({"missing" if check else "created": missing})
    elif not missing:
        out.say("Up to date.")
    elif check:
        out.say(f"Tables are missing for {', '.join(missing)}. Run `turnledger migrate`.")
    else:
        out.say(f"Made tables for {', '.join(missing)}.")
    if check and missing:
        raise typer.Exit(1)


def _migrate(target: Target, projections: list[Projection], check: bool) -> list[str]:
    try:
        with only_looking(), target.open(create=False, projections=projections) as ledger:
            if check:
                return ledger.migrate(check=True)
        missing = []
    except (StoreNotFound, Unsupported):
        missing = [_LOG]
    if check:
        return missing
    if (url := target.store).startswith("postgres"):  # The service's URL may forbid it.
        target = replace(target, named_store=f"{url}{'&' if '?' in url else '?'}migrate=true")
    with target.open(create=True, projections=projections) as ledger:
        return missing + ledger.migrate()
