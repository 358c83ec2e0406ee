"""The command that makes every table in advance, for roles that may not make their own."""

from pkgutil import resolve_name
from typing import Annotated

import typer

from turnledger import InvalidArgument, Ledger, StoreNotFound
from turnledger.cli import output as out
from turnledger.cli.options import AsJson, Target
from turnledger.extend import Projection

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
    missing = _migrate(context.obj, list(map(_imported, projection or ())), check)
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
    def opened(create: bool) -> Ledger:
        return target.open(create=create, projections=projections)

    try:
        opened(create=False).close()
        missing = []
    except StoreNotFound:
        missing = [_LOG]
    if check and missing:
        return missing
    with opened(create=not check) as ledger:
        return missing + ledger.migrate(check=check)


def _imported(name: str) -> Projection:
    """An instance, or a class that takes no arguments."""
    try:
        found = resolve_name(name)
        if isinstance(found, type) and issubclass(found, Projection):
            found = found()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InvalidArgument(
            f"The projection {name} could not be loaded: {error}. Name it as MODULE:NAME, with "
            "the module installed or on PYTHONPATH."
        ) from None
    if not isinstance(found, Projection):
        raise InvalidArgument(f"{name} is not a projection. Name a Projection class or instance.")
    return found
