"""Finds the rollout that a paginated fork takes its first lines from."""

import glob
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from turnledger_infrastructure.formats.spelling import Json
from turnledger_infrastructure.transcripts.agents.content import object_of, text_of
from turnledger_infrastructure.transcripts.agents.lines import LineFile, open_lines

_FOLDERS = ("sessions", "archived_sessions")


def header_of(file: LineFile) -> Json:
    """The first one names the file. A fork goes on with a copy of its parent's."""
    return next(filter(None, map(as_header, file.head())), {})


def as_header(record: Json) -> Json:
    if record.get("type") == "session_meta":
        return object_of(record.get("payload"))
    is_bare = record.keys() >= {"id", "timestamp", "instructions"}
    return record if is_bare and not record.keys() & {"type", "role", "messages"} else {}


def find_rollout(thread: str, near: Path) -> Path | None:
    for path in _candidates(thread, near.absolute()):
        with suppress(OSError), open_lines(path) as file:
            if text_of(header_of(file).get("id")) == thread:
                return path
    return None


def _candidates(thread: str, near: Path) -> Iterator[Path]:
    home = next((folder.parent for folder in near.parents[:4] if folder.name in _FOLDERS), None)
    if thread.replace("-", "").isalnum():
        pattern = f"*{glob.escape(thread[:100])}.jsonl"
        yield from near.parent.glob(pattern)
        for folder in _FOLDERS if home else ():
            yield from (home / folder).rglob(pattern) if home else ()
    yield from filter(Path.is_file, sorted(near.parent.glob("*.jsonl")))
