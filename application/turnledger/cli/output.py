"""Data goes to stdout and the rest to stderr. Stored text is never taken for escapes or markup."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import msgspec
from rich.cells import cell_len

from turnledger import Message, Page, Problem, TranscriptEntry, ViewStatus
from turnledger.text.describe import parts, remarks
from turnledger.text.escape import one_line, printable

_STYLES = {
    "user": "bold cyan",
    "assistant": "bold green",
    "tool": "bold yellow",
    "summary": "bold magenta",
    "held": "red",
    "damaged": "bold red",
    "waiting": "yellow",
    "running": "cyan",
    "interrupted": "yellow",
    "archived": "dim",
}
_LAST_COLUMN = 12

MOST_LISTED = 5


def say(text: str = "", style: str | None = None) -> None:
    if style and sys.stdout.isatty():
        _paint([(printable(text), style)])
    else:
        print(printable(text))


def _paint(pieces: Iterable[tuple[str, str]], *, at_least: int | None = None) -> None:
    """One line in colour. With `at_least`, it is cut at that column or at the terminal's edge."""
    from rich.console import Console
    from rich.text import Text

    console, line = Console(soft_wrap=True), Text.assemble(*pieces)
    if at_least is not None:
        line.rstrip()
        line.truncate(max(console.width, at_least), overflow="ellipsis")
    console.print(line)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def listed(names: Sequence[str]) -> str:
    more = " and more" if len(names) > MOST_LISTED else ""
    return ", ".join(map(one_line, names[:MOST_LISTED])) + more


def to_json(value: object) -> str:
    """Pure ASCII, so that it is safe in any terminal and any locale."""
    return json.dumps(msgspec.to_builtins(value), indent=2).replace("\x7f", "\\u007f")


def print_json(value: object) -> None:
    print(to_json(value))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Only the last column gives way to a narrow terminal, so ids can always be copied."""
    table = [headings, *([one_line("" if c is None else str(c)) for c in row] for row in rows)]
    widths = [max(map(cell_len, column)) + 2 for column in zip(*table, strict=True)][:-1]
    for row in table:
        cells = [c + " " * (w - cell_len(c)) for c, w in zip(row, [*widths, 0], strict=True)]
        if not sys.stdout.isatty():
            print("".join(cells).rstrip())
            continue
        styles = (
            "bold" if row is headings else _STYLES.get(cell, "") if heading == "STATUS" else ""
            for heading, cell in zip(headings, row, strict=True)
        )
        _paint(zip(cells, styles, strict=True), at_least=sum(widths) + _LAST_COLUMN)


def note_more(page: Page[Any]) -> None:
    if page.cursor:
        note(f"There are more: --cursor {page.cursor}")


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
    where = {"tenant": problem.stream and problem.stream.tenant, "session_id": problem.session_id}
    return {**where, "version": problem.version, "reason": problem.reason}


def print_views(views: Iterable[ViewStatus]) -> None:
    rows = [(view.name, view.position, view.lag, view.error) for view in views]
    print_table(["VIEW", "POSITION", "LAG", "ERROR"], rows)


@contextmanager
def progress(doing: str, *, in_bytes: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with what is done and the total. It draws only on a terminal."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    console, columns = Console(stderr=True), [*Progress.get_default_columns()]
    columns += [DownloadColumn()] if in_bytes else []
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def when(time: datetime | None, *, exact: bool = False) -> str:
    """An `exact` time can be given to --at, and names the same moment."""
    if time and exact:
        return f"{time:%Y-%m-%dT%H:%M:%S.%fZ}"
    return f"{time:%Y-%m-%dT%H:%M:%SZ}" if time else ""
