"""From a path to its conversations: decode, split into records, unwrap, then read each."""

import re
import reprlib
from pathlib import Path
from typing import Any

import msgspec

from turnledger_domain.errors import InvalidArgument, InvalidTranscript
from turnledger_domain.intake import admit
from turnledger_domain.values import clean_text
from turnledger_infrastructure.formats import parse, read
from turnledger_infrastructure.formats.endings import without_barred_calls
from turnledger_infrastructure.importers import omissions
from turnledger_infrastructure.importers.containers import (
    Body,
    checked_json,
    detect_format,
    refuse_agent_session,
    spelling,
    unwrap,
)
from turnledger_infrastructure.importers.conversation import BadLine, Conversation, at_line
from turnledger_infrastructure.importers.encoding import decode
from turnledger_infrastructure.importers.events import is_event_log, read_events
from turnledger_infrastructure.importers.foreign_formats import refuse_foreign_format
from turnledger_infrastructure.importers.records import Record, read_records

_MESSAGE_INDEX = re.compile(r"messages\[(\d+)\]")


def read_message_list(body: Body) -> Conversation:
    body = _respelt(body)
    format = detect_format(body)
    request = {"messages": [_message(entry) for entry in body.entries]}
    if body.system:
        request["system"] = checked_json(body.system)
        omissions.require_readable_blocks(body.system.line, request["system"])
    try:
        written = read(format, request)
    except InvalidArgument as error:
        index = _MESSAGE_INDEX.match(str(error))
        place = body.entries[int(index[1])] if index else body.system or body
        raise BadLine(place.line, str(error)) from None
    messages = without_barred_calls(written)
    try:
        admitted = [admit(message) for message in messages]
    except InvalidArgument as error:
        raise BadLine(_refused_line(format, body), str(error)) from None
    if not any(message.content for message in admitted):
        raise BadLine(
            body.line, 'No message here has any "content", so there is nothing to import.'
        )
    warnings = _unknown_blocks(body)
    if barred := sum(len(m.tool_calls) for m in written) - sum(len(m.tool_calls) for m in messages):
        said = f"Left out tool calls that were cut off, refused or declined: {barred}."
        warnings.append(at_line(body.line, said))
    return Conversation(format, admitted, warnings)


def _respelt(body: Body) -> Body:
    def entry(record: Record) -> Record:
        value = checked_json(record)
        if isinstance(value, dict) and "content" in value:
            value = {**value, "content": omissions.respelt(value["content"])}
        return msgspec.structs.replace(record, value=value)

    system = body.system
    if system:
        system = msgspec.structs.replace(system, value=omissions.respelt(checked_json(system)))
    return Body(body.line, list(map(entry, body.entries)), system)


def _unknown_blocks(body: Body) -> list[str]:
    lines: dict[str, int] = {}
    for entry in body.entries:
        for kind in omissions.unknown_types(entry.value.get("content")):
            lines.setdefault(kind, entry.line)
    return [
        at_line(line, f"Kept blocks of unknown type {reprlib.repr(kind)} as data only.")
        for kind, line in lines.items()
    ]


def _message(entry: Record) -> dict[str, Any]:
    value = entry.value
    if not isinstance(value, dict) or not spelling(value.get("role")):
        raise BadLine(
            entry.line,
            'Expected a message (with "role"), an event (with a "type" such as "user") or, if '
            'the file holds nothing else, conversations (with "messages").',
        )
    message = {**value, "role": spelling(value["role"])}
    omissions.require_understood(entry.line, message)
    return message


def _refused_line(format: str, body: Body) -> int:
    # An entry may become several messages, so a message's index does not lead back to it.
    for entry in body.entries:
        try:
            for message in parse(format, [_message(entry)]):
                admit(message)
        except InvalidArgument:
            return entry.line
    return (body.system or body).line


def read_conversations(path: Path) -> list[Conversation]:
    """The file's conversations in file order: at least one, and none of them empty.

    The whole file is checked first. Any fault is an `InvalidTranscript`.
    """
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidTranscript(clean_text(f"{path} cannot be read: {cause}.")) from None
    try:
        return _read(decode(data))
    except BadLine as fault:
        raise InvalidTranscript(clean_text(f"{path}, {fault}")) from None


def _read(text: str) -> list[Conversation]:
    records = []
    for record in read_records(text):
        # Torn lines are common in those files, and the format is the more useful thing to say.
        refuse_agent_session(record)
        refuse_foreign_format(record)
        records.append(record)
    if not records:
        raise BadLine(1, "The file is empty.")

    conversations, skipped = [], []
    for body in unwrap(records):
        for entry in body.entries:
            refuse_agent_session(entry)
            refuse_foreign_format(entry)
        if not body.entries:
            skipped.append(at_line(body.line, "Skipped a conversation with no messages."))
        elif is_event_log(body.entries):
            conversations.append(read_events(body))
        else:
            conversations.append(read_message_list(body))
    if not conversations:
        raise BadLine(records[0].line, "The file holds no messages.")
    first, *rest = conversations
    return [msgspec.structs.replace(first, warnings=first.warnings + skipped), *rest]
