"""Recognises a coding agent's file by its first lines, and chooses its reader."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from turnledger_infrastructure.formats.fields import Json
from turnledger_infrastructure.importers import claude_code, codex
from turnledger_infrastructure.importers.agent_content import Recording
from turnledger_infrastructure.importers.agent_lines import LineFile

_MARKS_A_MESSAGE_LIST = frozenset({"role", "messages", "traj", "history"})


class AgentFormat(NamedTuple):
    """`read` gives a file's sessions, the main one first. They can be read until it is left.

    `likely_id` is the first one's id as far as one record tells, and `companions` are the files
    that belong with this one.
    """

    name: str
    recognises: Callable[[Json], bool]
    likely_id: Callable[[Json], str | None]
    read: Callable[[LineFile], AbstractContextManager[list[Recording]]]
    companions: Callable[[Path], list[Path]] = lambda _: []


_FORMATS = (
    AgentFormat("codex", codex.recognises, codex.likely_id, codex.read),
    AgentFormat(
        "claude-code",
        claude_code.recognises,
        claude_code.likely_id,
        claude_code.read,
        claude_code.subagent_files,
    ),
)


def recognise(file: LineFile) -> tuple[AgentFormat, list[str]] | None:
    """The file's format, and the ids that its main session is likely to have."""
    found = None
    for record in file.head():
        found = found or next((each for each in _FORMATS if each.recognises(record)), None)
        if found and (id := found.likely_id(record)):
            return found, list(dict.fromkeys([id, file.path.stem]))
        if (not found and record.keys() & _MARKS_A_MESSAGE_LIST) or _is_event_line(record):
            return None
    return found and (found, [file.path.stem])


def _is_event_line(record: Json) -> bool:
    return record.get("type") in ("user", "assistant") and not record.keys() & {"message", "uuid"}
