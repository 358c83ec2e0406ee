"""What Claude Code gets back from the hook, even when its command line does not parse."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import typer

from turnledger.cli.output import note
from turnledger.text.escape import one_line

_BLOCKS_THE_HOST = 2

Reply: TypeAlias = dict[str, object]


def written(reply: Reply) -> str:
    return json.dumps(reply, ensure_ascii=False) + "\n"


def warn(cause: str) -> None:
    """After exit status 0, the host shows the user `systemMessage` and only logs stderr."""
    warning = f"Turnledger's hook did not finish. {one_line(cause, 1000)}"
    note(f"Warning: {warning}")
    send({"systemMessage": warning})


def send(reply: Reply) -> None:
    if reply:
        sys.stdout.buffer.write(written(reply).encode())
        sys.stdout.buffer.flush()


@contextmanager
def never_blocking(root: typer.Typer) -> Iterator[None]:
    """Wrong usage exits with 2, at which Claude Code would refuse to compact."""
    try:
        yield
    except SystemExit as exit:
        if exit.code != _BLOCKS_THE_HOST or not _is_meant(root, sys.argv[1:]):
            raise
        if "config" in sys.argv[sys.argv.index("hook") :]:
            sys.exit(1)
        warn("Its command line is wrong. Replace it with one from `turnledger hook config`.")
        sys.exit(0)


def _is_meant(root: typer.Typer, words: list[str]) -> bool:
    """The words did not parse. `--store $UNSET hook` even takes the command for a value."""
    group = typer.main.get_group(root)
    valued = {name for p in group.params if not getattr(p, "is_flag", False) for name in p.opts}
    free = (word for before, word in zip(["", *words], words, strict=False) if before not in valued)
    return "hook" in words and next((w for w in free if w in group.commands), "hook") == "hook"
