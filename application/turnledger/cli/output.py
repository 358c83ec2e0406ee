"""Data goes to stdout and the rest to stderr. Stored text is never taken for escapes or markup."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import msgspec
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from turnledger import Message, Problem, TranscriptEntry, ViewStatus
from turnledger.describing import parts, remarks
from turnledger.printable import one_line, printable

_STYLES = {
    "user": "bold cyan",
    "assistant": "bold green",
    "tool": "bold yellow",
    "summary": "bold magenta",
    "held": "red",
    "damaged": "bold red",
    "waiting": "yellow",
    "interrupted": "yellow",
    "archived": "dim",
}


def say(text: str = "", style: str | None = None) -> None:
    if style and sys.stdout.isatty():
        Console(soft_wrap=True).print(Text(printable(text), style))
    else:
        print(printable(text))


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def to_json(value: object) -> str:
    """Pure ASCII, so that it is safe in any terminal and any locale."""
    return json.dumps(msgspec.to_builtins(value), indent=2).replace("\x7f", "\\u007f")


def print_json(value: object) -> None:
    print(to_json(value))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Only the last column gives way to a narrow terminal, so ids can always be copied."""
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    cells = [[one_line("" if cell is None else str(cell)) for cell in row] for row in rows]
    table = Table(box=None, pad_edge=False, header_style="bold")
    used = 0
    for index, heading in enumerate(headings[:-1]):
        width = max(Text(text).cell_len for text in [heading, *(row[index] for row in cells)])
        table.add_column(heading, min_width=width, no_wrap=True)
        used += width + 2
    table.add_column(headings[-1], no_wrap=True, max_width=max(console.width - used, 12))
    for row in cells:
        styles = (
            _STYLES.get(cell, "") if h == "STATUS" else ""
            for h, cell in zip(headings, row, strict=True)
        )
        table.add_row(*map(Text, row, styles))
    with console.capture() as capture:
        console.print(table, crop=False)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def print_message(message: Message, *, remarked: Iterable[str] = (), sign: str = "") -> None:
    who = f"{message.role} ({message.name})" if message.name else message.role
    heading = "  ·  ".join([f"[{message.version}] {who}", *remarked])
    say(sign + one_line(heading), _STYLES.get(message.role, "bold"))
    for caption, text in parts(message):
        if caption:
            say(f"{sign}  {one_line(caption)}", "dim")
        # Every stored line is indented, so none can pass for a heading.
        indent = sign + ("    " if caption else "  ")
        if text:
            say("\n".join(indent + line for line in printable(text).split("\n")))


def print_entry(entry: TranscriptEntry) -> None:
    if entry.message:
        print_message(entry.message, remarked=remarks(entry))
    else:
        say(one_line("  ·  ".join([f"[{entry.version}] {entry.kind}", *remarks(entry)])), "bold")


def message_json(message: Message) -> dict[str, Any]:
    return {"role": message.role, "text": message.text, **msgspec.to_builtins(message)}


def entry_json(entry: TranscriptEntry) -> dict[str, object]:
    message = message_json(entry.message) if entry.message else {"role": None, "text": ""}
    return {**message, **{k: v for k, v in msgspec.structs.asdict(entry).items() if k != "message"}}


def problem_json(problem: Problem) -> dict[str, object]:
    return {"session_id": problem.session_id, "version": problem.version, "reason": problem.reason}


def print_views(views: Iterable[ViewStatus]) -> None:
    rows = [(view.name, view.position, view.lag, view.error) for view in views]
    print_table(["VIEW", "POSITION", "LAG", "ERROR"], rows)


@contextmanager
def progress(doing: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with what is done and the total. It draws only on a terminal."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def when(time: datetime | None, *, exact: bool = False) -> str:
    """An `exact` time can be given to --at, and names the same moment."""
    if time and exact:
        return f"{time:%Y-%m-%dT%H:%M:%S.%fZ}"
    return f"{time:%Y-%m-%dT%H:%M:%SZ}" if time else ""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
