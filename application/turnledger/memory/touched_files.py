"""The files that a tool call names. Tools have no common schema, so this goes by usual names."""

import re
from typing import NamedTuple

import msgspec

from turnledger_domain.blocks import ToolCall

_PATH_KEY = re.compile(
    r"(|file|notebook|target|absolute|output)_?(path|file|filename|name)s?", re.I
)
_CHANGES = re.compile(
    r"write|edit|create|patch|save|replace|insert|delete|remove|move|append", re.I
)
_PATCHED = re.compile(r"^\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)$", re.MULTILINE)
_MAY_NAME_A_FILE = re.compile(r"path|file", re.I)
_LONGEST_PATH = 1024


class Touch(NamedTuple):
    path: str
    changed: bool


def touched_by(call: ToolCall) -> list[Touch]:
    if not _MAY_NAME_A_FILE.search(call.arguments):
        return []
    try:
        arguments = msgspec.json.decode(call.arguments)
    except (msgspec.DecodeError, RecursionError):
        arguments = {"input": call.arguments}
    if not isinstance(arguments, dict) or "url" in arguments or "method" in arguments:
        return []
    changes = bool(_CHANGES.search(call.name)) and arguments.get("command") != "view"
    touches = []
    for key, value in arguments.items():
        for text in value if isinstance(value, list) else [value]:
            if not isinstance(text, str):
                continue
            if _PATH_KEY.fullmatch(key) and _MAY_NAME_A_FILE.search(key):
                touches.append(Touch(text, changes))
            elif key in ("input", "patch", "command", "cmd") and "*** Begin Patch" in text:
                touches += [Touch(path.strip(), True) for path in _PATCHED.findall(text)]
    return [t for t in touches if 0 < len(t.path) <= _LONGEST_PATH and t.path.isprintable()]
