"""Rendering as a session does it: from messages that have been through the log."""

import msgspec

from support.validators import problems
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats import parse, render


def stored(messages):
    """The messages as they are read back, with versions from 1."""
    encoded = msgspec.json.encode([admit(message) for message in messages])
    return [
        msgspec.structs.replace(message, version=version)
        for version, message in enumerate(msgspec.json.decode(encoded, type=list[Message]), 1)
    ]


def sent(format, messages, **options):
    """The messages or items of a rendering, which must be valid."""
    body = render(format, stored(messages), **options)
    assert problems(format, body) == []
    return body["input" if format == "openai-responses" else "messages"]


def round_trip(format, value):
    return render(format, stored(parse(format, value)))
