"""Reads an OpenAI Chat or Anthropic message list, and ties a fault in it to its line."""

import re
from typing import Any

from turnledger_domain.errors import InvalidArgument
from turnledger_domain.intake import admit
from turnledger_infrastructure.formats import parse
from turnledger_infrastructure.transcripts.containers import Body, checked_json
from turnledger_infrastructure.transcripts.conversation import BadLine, Conversation
from turnledger_infrastructure.transcripts.detection import detect_format, spelling
from turnledger_infrastructure.transcripts.records import Record

_MESSAGE_INDEX = re.compile(r"messages\[(\d+)\]")


def read_message_list(body: Body) -> Conversation:
    format = detect_format(body)
    request = {"messages": [_message(entry) for entry in body.entries]}
    if body.system:
        request["system"] = checked_json(body.system)
    try:
        messages = parse(format, request)
    except InvalidArgument as error:
        index = _MESSAGE_INDEX.match(str(error))
        place = body.entries[int(index[1])] if index else body.system or body
        raise BadLine(place.line, str(error)) from None
    try:
        return Conversation(format, [admit(message) for message in messages])
    except InvalidArgument as error:
        raise BadLine(_refused_line(format, body), str(error)) from None


def _message(entry: Record) -> dict[str, Any]:
    value = checked_json(entry)
    if not isinstance(value, dict) or not spelling(value.get("role")):
        raise BadLine(
            entry.line,
            'Expected a message (with "role"), an event (with a "type" such as "user") or, if '
            'the file holds nothing else, conversations (with "messages").',
        )
    return {**value, "role": spelling(value["role"])}


def _refused_line(format: str, body: Body) -> int:
    # An entry may become several messages, so a message's index does not lead back to it.
    for entry in body.entries:
        try:
            for message in parse(format, [_message(entry)]):
                admit(message)
        except InvalidArgument:
            return entry.line
    return (body.system or body).line
