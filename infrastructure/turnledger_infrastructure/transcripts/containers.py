"""Finds each conversation's entries in whatever a file wraps them in."""

from collections.abc import Iterator
from typing import Any

import msgspec

from turnledger_domain.errors import InvalidMessage
from turnledger_domain.values import clean_json
from turnledger_infrastructure.transcripts.conversation import BadLine
from turnledger_infrastructure.transcripts.records import Record

# A request body, a SWE-agent trajectory and a tau-bench run.
_LIST_KEYS = ("messages", "history", "traj")


class Body(msgspec.Struct, frozen=True):
    """One conversation, not yet read: its messages or events, and a top-level `system`."""

    line: int
    entries: list[Record]
    system: Record | None = None


def unwrap(records: list[Record]) -> Iterator[Body]:
    if not _are_conversations(records):
        yield Body(records[0].line, records)
        return
    for record in records:
        if not isinstance(record.value, list):
            yield _body(record)
        elif _are_conversations(items := record.items()):
            yield from map(_body, items)
        else:
            yield Body(record.line, items)


def checked_json(record: Record) -> Any:
    """The value within the ledger's limits. What lies outside the entries is not held to them."""
    try:
        return clean_json(record.value)
    except InvalidMessage as error:
        raise BadLine(record.line, str(error)) from None


def _are_conversations(records: list[Record]) -> bool:
    # The first record decides, so that an error names the odd one out.
    return bool(records) and _is_conversation(records[0].value)


def _is_conversation(value: object) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, list)
    is_entry = "role" in value or ("type" in value and "content" in value)
    return not is_entry and any(key in value for key in _LIST_KEYS)


def _body(record: Record) -> Body:
    value = record.value
    if not _is_conversation(value):
        raise BadLine(
            record.line,
            'Expected a conversation like those before it: an array, or an object with "messages".',
        )
    if isinstance(value, list):
        return Body(record.line, record.items())
    keys = [key for key in _LIST_KEYS if key in value]
    key, *others = [key for key in keys if value[key]] or keys[:1]
    for other in others:
        if value[other] != value[key]:
            raise BadLine(record.line, f'"{key}" and "{other}" differ. Keep the one to import.')
    entries = record.field(key)
    if not isinstance(entries.value, list):
        raise BadLine(entries.line, f'"{key}" must be an array of messages.')
    system = None if value.get("system") is None else record.field("system")
    return Body(record.line, entries.items(), system)
