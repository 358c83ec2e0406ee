"""Commands that make a keyring and look after it."""

import os
from base64 import b64encode
from typing import Annotated

import typer

from turnledger import InvalidArgument, Keyring
from turnledger.cli import output as out
from turnledger.cli.options import MASTER_KEY, Target, master_keys, open_ledger
from turnledger.operations import restored
from turnledger.text.escape import counted, one_line

app = typer.Typer(
    help="Make a keyring, change its master key, or give up lost keys.", no_args_is_help=True
)


@app.command()
def init(context: typer.Context) -> None:
    """Make the keyring that --keyring names, and print a new master key for it.

    If TURNLEDGER_MASTER_KEY is set, that is its master key, and none is printed.
    """
    target: Target = context.obj
    new = None if os.environ.get(MASTER_KEY) else os.urandom(32)
    keyring = Keyring(_url(target), master=new or master_keys(target.feature_dir))
    if not keyring.create():
        raise InvalidArgument(
            "That keyring exists, and is unchanged. To give it another master key, use "
            "`turnledger keys rotate`."
        )
    out.note("Made the keyring. Back it up apart from the log: without it, nothing can be read.")
    if new:
        print(b64encode(new).decode())
        out.note(f"Keep that master key secret, and give it to each process as {MASTER_KEY}.")


@app.command()
def generate() -> None:
    """Print a new master key, for a rotation. It changes nothing."""
    print(b64encode(os.urandom(32)).decode())


@app.command()
def rotate(context: typer.Context) -> None:
    """Rewrap every key. Set TURNLEDGER_MASTER_KEY to NEW,OLD. If it is killed, run it again."""
    target: Target = context.obj
    url, masters = _url(target), master_keys(target.feature_dir)
    if len(masters) < 2:
        raise InvalidArgument(
            f"Set {MASTER_KEY} to the new master key, a comma and the old one. "
            "`turnledger keys generate` prints a new one."
        )
    count = Keyring(url, master=masters).rotate(masters[0])
    out.say(f"The new master key wraps {counted(count, 'key')}. The old one is no longer needed.")


@app.command("write-off")
def write_off(
    context: typer.Context,
    yes: Annotated[bool, typer.Option("--yes", help="Erase them. Otherwise, only list.")] = False,
) -> None:
    """Erase the sessions and works, of every tenant, whose keys are lost for good."""
    lost = restored.write_off(open_ledger(context, check_tenant=False)._scope, dry_run=not yes)
    for stream in lost:
        out.say(one_line(stream))
    if lost and not yes:
        out.note("Their keys are lost. If no backup of the keyring has them, add --yes to erase.")
    else:
        out.note(f"Erased {counted(len(lost), 'stream')}." if lost else "No key is lost.")


def _url(target: Target) -> str:
    if not target.keyring_url:
        raise InvalidArgument(
            "Name the keyring with TURNLEDGER_KEYRING or --keyring, such as sqlite:///keys.db."
        )
    return target.keyring_url
