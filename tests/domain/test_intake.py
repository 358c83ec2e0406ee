from itertools import product

import msgspec
import pytest
from msgspec.structs import replace

from turnledger_domain.blocks import Opaque, Reasoning, Text, ToolCall, ToolResult
from turnledger_domain.errors import InvalidMessage
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message, Usage
from turnledger_domain.summaries import Summary


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"a": value}
    return value


def test_a_lone_surrogate_becomes_the_replacement_character_wherever_it_is():
    message = admit(Message("user", (Text("a\ud83d"), Opaque({"k\udc00": ["\ud83d"]}))))
    assert message.content == (Text("a\ufffd"), Opaque({"k\ufffd": ["\ufffd"]}))


def test_a_surrogate_pair_is_joined_not_replaced():
    assert admit(Message.user("\ud83d\udc4b")).text == "\N{WAVING HAND SIGN}"


def test_json_may_be_nested_200_deep():
    assert admit(Message("user", (Opaque(nested(200)),))).content[0].value == nested(200)


def test_fields_that_the_ledger_sets_cannot_be_forged():
    forged = Message("user", (Text("hi"),), erased=True, version=9, session_id="x", misfit="no")
    assert admit(forged) == Message.user("hi")


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("hello", "Expected a Message"),
        ([Message.user("hi")], "its own argument"),
        (Message.user(b"bytes"), "no bytes"),
        (Message.user(None), "missing required field `text`"),
        (Message.user(5), "Expected `str`, got `int`"),
        (Message("robot"), "Invalid enum value"),
        (Message("user", extra={"x": float("nan")}), "no nan"),
        (Message("user", extra={1: "x"}), "keys are text"),
        (Message("user", extra={"x": object()}), "no object"),
        (Message("user", (Opaque(nested(201)),)), "over 200 deep"),
        (Message("user", (ToolCall("c", "f"),)), "cannot hold a tool call"),
        (Message("system", (Reasoning("hm"),)), "cannot hold a tool call or reasoning"),
        (Message("user", (ToolResult("c"),)), "cannot hold a tool result"),
        (Message("tool", (Text("x"),)), "holds one result"),
        (Message.assistant(tool_calls=[ToolCall("c", "f", {"a": 1})]), "Expected `str`"),
        (Message.assistant("x", usage=Usage(-1)), "not token counts"),
    ],
)
def test_a_bad_message_is_refused_with_its_cause(message, cause):
    with pytest.raises(InvalidMessage, match=cause):
        admit(message)


def test_a_message_over_64_mib_is_refused():
    with pytest.raises(InvalidMessage, match="over the limit of 64 MiB"):
        admit(Message.user("x" * (64 * 2**20 + 1)))


def test_a_simple_message_is_judged_like_any_other():
    """A name sends a message the long way round, through every check."""
    texts = ["", "plain", "café", "a\ud83d", Summary("subclass"), b"bytes", None, 5]
    extras = [{}, {"extra": {"a": (1,)}}, {"shape": {"a": float("nan")}}]
    said = [Text(text, **extra) for text in texts for extra in extras]
    blocks = [
        *said,
        *(ToolCall(*fields) for fields in product(texts, repeat=3)),
        *(ToolResult(text, (Text("x"),)) for text in texts),
        *(ToolResult("c", kind([block])) for block in said for kind in (tuple, list)),
        *(ToolResult("c", (Text("x"),), *rest) for rest in product([0, True], [None, "odd"])),
        "no block",
    ]

    def verdict(message):
        try:
            return msgspec.json.encode(replace(admit(message), name=None))
        except InvalidMessage as error:
            return str(error)

    for role, block in product(["user", "assistant", "tool", "robot", None], blocks):
        message = Message(role, (block,))
        assert verdict(message) == verdict(replace(message, name="n")), message
