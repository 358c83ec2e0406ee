"""A transcript as Markdown, in which no stored text can become a link, a tag or a heading."""

import re
from collections.abc import Iterable, Iterator

from turnledger.queries.transcript import TranscriptEntry
from turnledger.text.describe import parts, remarks
from turnledger.text.escape import one_line, printable
from turnledger_projections.catalog import SessionInfo

_INLINE = r"[\\`*\[\]<>&|~$]|(?<!\w)_|_(?!\w)|(?<=\w):(?=//)|(?<=www)\."
_MARKUP = re.compile(rf"{_INLINE}|^[ \t]|^[#=+-]|^\d+[.)]", re.MULTILINE)


def to_markdown(session: SessionInfo, entries: Iterable[TranscriptEntry]) -> str:
    facts = {
        "Session": session.id,
        "User": session.user,
        "Status": session.status,
        "Forked from": session.parent and f"{session.parent} at version {session.forked_at}",
        "Labels": ", ".join(f"{k}={v}" if v else k for k, v in session.labels.items()),
    }
    listed = "\n".join(f"- {name}: {_inline(value)}" for name, value in facts.items() if value)
    sections = (section for entry in entries for section in _sections(entry))
    return "\n\n".join([f"# {_inline(session.title or session.id)}", listed, *sections]) + "\n"


def _sections(entry: TranscriptEntry) -> Iterator[str]:
    message = entry.message
    who: str = message.role if message and entry.kind == "message" else entry.kind
    if message and message.name:
        who += f" ({_inline(message.name)})"
    yield f"## {entry.version}. {who}"
    time = (message and message.sent_at) or entry.time
    yield " · ".join([f"{time:%Y-%m-%d %H:%M:%S} UTC", *map(_inline, remarks(entry))])
    for caption, text in parts(message) if message else ():
        if caption:
            yield f"**{_inline(caption)}**"
        if text.strip():
            text = printable(text)
            yield _fenced(text) if caption or _MARKUP.search(text) else _quoted(text)


def markdown_line(text: str) -> str:
    """Stored text for the middle of a line of Markdown, where it can be nothing but text."""
    return _inline(text)


def markdown_quote(text: str) -> str:
    """Stored text as a block quote. It keeps its lines, and none can become markup."""
    text = printable(text)
    return _quoted(_fenced(text) if _MARKUP.search(text) else text)


def _inline(text: str) -> str:
    return re.sub(_INLINE, lambda found: f"\\{found[0]}", one_line(text))


def _quoted(text: str) -> str:
    return "\n".join(f"> {line}".rstrip() for line in text.split("\n"))


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
