"""LangGraph gets back what it stored, as it does from its own savers."""

import asyncio
import importlib
import math
import random
import sqlite3
import sys
from base64 import b64decode
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import NamedTuple

import pytest
from langchain_core import messages as lc
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command, Overwrite, Send
from pydantic import BaseModel, SecretStr

from support.graphs import CONFIG
from support.validators import problems
from turnledger import AsyncLedger, InvalidArgument, Ledger, SessionNotFound
from turnledger.integrations.langgraph import LedgerSaver

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5E"
ORDER = {"name": "refund", "args": {"order": 17, "why": "é\0"}, "id": "c1"}
MESSAGES = [
    lc.SystemMessage("Be brief.", id="s"),
    lc.HumanMessage("A NUL \0 and more", id="h", name="alice", additional_kwargs={"$n": 1.0}),
    lc.HumanMessage(
        ["Look", {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}]
    ),
    lc.AIMessage(
        [
            {"type": "thinking", "thinking": "They want money.", "signature": "abc"},
            {"type": "text", "text": "On it.", "citations": []},
            {"type": "tool_use", "id": "c1", "name": "refund", "input": ORDER["args"]},
        ],
        id="a",
        tool_calls=[ORDER],
        invalid_tool_calls=[{"name": "f", "args": "{", "id": "c2", "error": "cut"}],
        response_metadata={"model_name": "m", "at": datetime(2026, 3, 1, tzinfo=UTC)},
        usage_metadata={"input_tokens": 7, "output_tokens": 2, "total_tokens": 9},
    ),
    lc.ToolMessage("", id="r", tool_call_id="c1", status="error", artifact={1: b"\xff"}),
    lc.AIMessageChunk("Part", id="k", chunk_position="last"),
    lc.ChatMessage("Hm", role="critic", id="c", mood="stern"),
    lc.FunctionMessage("old", name="f"),
    lc.HumanMessage("yes", id=None),
    lc.HumanMessage("yes", id=None),
    lc.HumanMessage("yes", id="y"),
    lc.HumanMessage("No, an edit", id="y"),
]
VALUES = [
    *(None, True, 1, 1.0, math.inf, "", "\0", b"\0", "A NUL \0 and more", ORDER, (1, [2])),
    *({"$message": 2}, {1: "one"}, {(1, 2): 3}, {3}, Decimal("1.10"), [lc.RemoveMessage("h")]),
    *(Send("node", {"messages": MESSAGES[:4]}), Overwrite(MESSAGES[:2]), MESSAGES[3]),
    Command(update={"messages": MESSAGES[1:2]}, goto="node"),
]


class Note(lc.HumanMessage):
    urgency: int


class Ticket(BaseModel):
    opened: datetime
    about: list[lc.AnyMessage]


@dataclass(frozen=True)
class Quote:
    text: str

    def __post_init__(self):
        if not self.text:
            raise ValueError("A quote is never empty.")


def put(saver, **values):
    checkpoint = empty_checkpoint() | {"channel_values": values}
    return saver.put(CONFIG, checkpoint, {}, {})


def values_in(saver):
    return saver.get(CONFIG)["channel_values"]


def test_the_conformance_kit_passes_all_of_its_81_tests():
    @checkpointer_test(name="LedgerSaver")
    async def fresh():
        with Ledger("memory://") as ledger:
            yield LedgerSaver(ledger)

    results = asyncio.run(validate(fresh)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_passed for result in results) == 81


@pytest.mark.parametrize("seed", range(4))
def test_random_operations_get_the_same_answers_as_from_the_stock_saver(ledger, seed):
    choose, stored = random.Random(seed), []
    stock = SqliteSaver(sqlite3.connect(":memory:", check_same_thread=False))
    ours = [LedgerSaver(ledger), LedgerSaver(ledger)]

    def both(method, *arguments, **options):
        savers = stock, choose.choice(ours)
        answers = [getattr(saver, method)(*arguments, **options) for saver in savers]
        expected, found = map(list, answers) if method == "list" else answers
        assert found == expected
        return found

    def value(channel):
        if channel == "messages":
            return choose.sample(MESSAGES, choose.randrange(len(MESSAGES)))
        return choose.choice(VALUES)

    for step in range(70):
        thread, namespace = choose.choice("ab"), choose.choice(["", "", "sub:1"])
        place = {"configurable": {"thread_id": thread, "checkpoint_ns": namespace}}
        config = choose.choice(stored) if stored and choose.random() < 0.8 else place
        match choose.choices(["put", "write", "list", "delete"], [8, 8, 3, 0.4])[0]:
            case "put":
                parent = both("get_tuple", config)
                before = parent.checkpoint if parent else empty_checkpoint()
                changed = dict.fromkeys(choose.sample(["messages", "x", "y"], 2), step + 1)
                checkpoint = before | {
                    "id": f"{choose.randrange(100):02}.{step}",
                    "channel_versions": before["channel_versions"] | changed,
                    "channel_values": before["channel_values"] | {n: value(n) for n in changed},
                }
                for _ in range(choose.randint(1, 2)):
                    made = both("put", config, checkpoint, {"step": step % 3}, changed)
                stored.append(made)
            case "write" if config is not place:
                kinds = choose.choice([["messages", "x"], ["__interrupt__", "__error__"]])
                writes = [(name, value(name)) for name in choose.choices(kinds, k=2)]
                task = choose.choice("pqr")
                both("put_writes", config, writes, task, f"path {-ord(task)}")
            case "list":
                options = {
                    "filter": choose.choice([None, {"step": 1}]),
                    "before": choose.choice([None, *stored[-1:]]),
                    "limit": choose.choice([None, 0, 2]),
                }
                scopes = [None, place, config, {"configurable": {"thread_id": thread}}]
                both("list", choose.choice(scopes), **options)
            case "delete":
                both("delete_thread", thread)
    assert list(LedgerSaver(ledger).list(None)) == list(stock.list(None))
    assert ledger.verify().ok


def test_every_kind_of_message_is_stored_once_and_renders_for_any_provider(ledger, saver):
    put(saver, messages=MESSAGES[:-1], again=MESSAGES[:-1])
    assert values_in(LedgerSaver(ledger)) == {"messages": MESSAGES[:-1], "again": MESSAGES[:-1]}
    session = ledger.session("t")
    assert len(session.history()) == len(session.context()) == len(MESSAGES) - 1
    log = b"".join(ledger.export(session_id="t"))
    assert [log.count(text.encode()) for text in (PIXEL, "On it.", "They want money.")] == [1, 1, 1]
    for format in ("anthropic", "openai-chat", "openai-responses"):
        assert problems(format, session.render(format)) == []
        assert PIXEL in str(session.render(format))
    assert ledger.info("t").tokens == 9


def test_a_message_that_is_changed_in_place_is_stored_as_an_edit(saver):
    message = lc.HumanMessage("Before", id="h")
    put(saver, messages=[message])
    first = put(saver, messages=[message])
    message.additional_kwargs["seen"] = True
    put(saver, messages=[message])
    assert values_in(saver)["messages"] == [message]
    assert saver.get(first)["channel_values"]["messages"][0].additional_kwargs == {}


def test_a_lone_surrogate_is_replaced_and_its_message_is_still_recognised(ledger, saver):
    for _ in range(2):
        put(saver, messages=[lc.HumanMessage("a\ud800", id="h")], text="\udc00")
    assert values_in(saver) == {"messages": [lc.HumanMessage("a\ufffd", id="h")], "text": "\ufffd"}
    assert len(ledger.session("t").history()) == 1


@pytest.mark.parametrize("id", ["m", None])
@pytest.mark.parametrize("key", ["a", "$a"])
@pytest.mark.parametrize(
    "make",
    [
        lambda keyed: lc.AIMessage("", tool_calls=[{"id": "c", "name": "f", "args": keyed}]),
        lambda keyed: lc.HumanMessage("Hi", additional_kwargs=keyed),
    ],
    ids=["arguments", "field"],
)
def test_a_lone_surrogate_in_a_key_does_not_repeat_its_message(ledger, saver, make, key, id):
    sent, kept = (make({key + end: 1}).model_copy(update={"id": id}) for end in "\ud800\ufffd")
    for _ in range(2):
        put(saver, messages=[sent], copy=[sent])
    assert values_in(saver) == {"messages": [kept], "copy": [kept]}
    assert len(list(ledger.events(session_id="t", type="appended"))) == 1


def test_the_hosts_types_come_back_but_in_strict_mode_only_if_allowed(ledger, saver, monkeypatch):
    note = Note("Call me back today", id="n", urgency=3)
    ticket = Ticket(opened=datetime(2026, 3, 1, tzinfo=UTC), about=MESSAGES[:2])
    values = {"messages": [note], "ticket": ticket, "quote": Quote(note.content)}
    serde = JsonPlusSerializer(allowed_msgpack_modules=[Note, Ticket, Quote])
    put(saver, **values)
    assert values_in(LedgerSaver(ledger)) == values_in(LedgerSaver(ledger, serde=serde)) == values
    monkeypatch.setenv("LANGGRAPH_STRICT_MSGPACK", "true")
    saver = LedgerSaver(ledger)
    assert values_in(saver.with_allowlist([Note, Ticket, Quote])) == values
    assert values_in(saver) == {
        "messages": [lc.HumanMessage(note.content, id="n", urgency=3)],
        "ticket": {"opened": ticket.opened, "about": MESSAGES[:2]},
        "quote": {"text": note.content},
    }
    [stored] = ledger.events(session_id="t", type="turnledger.langgraph.checkpointed")
    assert b"Be brief" not in b64decode(
        stored.data.values["ticket"]["$object"][0]["$serialized"][1]
    )


def test_loading_never_imports_what_stored_data_names(ledger, saver, tmp_path, monkeypatch):
    (tmp_path / "named_in_the_log.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    foreign = {"__module__": "named_in_the_log"}
    thing = dataclass(type("Thing", (), {}))
    thing.__module__ = foreign["__module__"]
    put(saver, thing=thing(), messages=[type("Odd", (lc.HumanMessage,), foreign)("Hi", id="h")])
    with pytest.raises(InvalidArgument, match="Import named_in_the_log"):
        values_in(LedgerSaver(ledger))
    (tmp_path / "named_in_the_log.py").unlink()
    importlib.invalidate_caches()
    assert values_in(LedgerSaver(ledger)) == {
        "thing": {},
        "messages": [lc.HumanMessage("Hi", id="h")],
    }
    assert "named_in_the_log" not in sys.modules


class Size(Enum):
    LARGE = 3


class Point(NamedTuple):
    x: int


@pytest.mark.parametrize(
    "value",
    [Size.LARGE, Point(1), {Size.LARGE}, {(1, 2): Quote("a")}, Quote([Point(1)]), SecretStr("key")],
    ids=repr,
)
def test_every_kind_of_class_comes_back_as_from_the_stock_saver(ledger, saver, value):
    put(saver, x=value)
    stock = JsonPlusSerializer()
    expected = stock.loads_typed(stock.dumps_typed(value))
    assert repr(values_in(LedgerSaver(ledger))["x"]) == repr(expected) == repr(value)


def test_loading_calls_nothing_but_a_data_class(saver, tmp_path):
    forged = dataclass(type("FileIO", (), {"__annotations__": {"file": str, "mode": str}}))
    forged.__module__, target = "io", str(tmp_path / "made")
    put(saver, x=forged(target, "w"))
    assert values_in(saver) == {"x": {"file": target, "mode": "w"}}
    assert not list(tmp_path.iterdir())


def test_one_user_cannot_read_write_or_delete_the_thread_of_another(ledger):
    alice, bob = (LedgerSaver(ledger.for_user(name)) for name in ("alice", "bob"))
    put(alice, x=1)
    assert (bob.get(CONFIG), list(bob.list(None))) == (None, [])
    with pytest.raises(SessionNotFound):
        put(bob, x=2)
    bob.delete_thread("t")
    assert (values_in(alice), ledger.info("t").user) == ({"x": 1}, "alice")


def test_a_saver_refuses_an_async_ledger():
    with pytest.raises(InvalidArgument, match="takes a Ledger"):
        LedgerSaver(AsyncLedger("memory://"))
