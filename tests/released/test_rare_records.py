"""What a store in format 1 may hold, and the released ones happen not to. Only add to these."""

from base64 import b64encode
from dataclasses import replace

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.base import empty_checkpoint

from released import stores
from released.stores import parsed, records_of
from support.conversation import calls, user
from turnledger import Ledger, Media, Message, Text, ToolResult
from turnledger.extend import split_record
from turnledger.idempotency import fingerprint
from turnledger.integrations.langgraph import LedgerSaver
from turnledger_domain.runs import versions_in
from turnledger_domain.streams import ERASURES, StreamId
from turnledger_infrastructure import formats
from turnledger_infrastructure.record.erasures import ErasedVersions
from turnledger_infrastructure.record.mapper import RecordMapper
from turnledger_infrastructure.record.registry import Registry
from turnledger_infrastructure.stores.base import Advance, Head
from turnledger_infrastructure.stores.jsonl.folder import file_name
from turnledger_infrastructure.stores.memory import MemoryStore


@pytest.fixture
def records(release, tmp_path):
    return records_of(stores.copy_files(release, "sqlite", tmp_path))


def part_played(event):
    message, result = event.message, event.message.result
    answer = result and (result.call_id, result.outcome)
    made = [call.id for call in message.tool_calls]
    return message.role, made, answer, event.staged, event.delivers, event.corrects


def test_any_message_would_play_the_same_part_once_erased(records):
    read = RecordMapper(Registry()).to_domain_event
    for record in (record for record in records if record.topic == "appended"):
        erased = replace(record, state=split_record(record.state)[0])
        assert part_played(read(erased).data) == part_played(read(record).data)


def test_a_quiet_entry_of_the_journal_alone_accounts_for_a_missing_body(records):
    journal, store = [r for r in records if r.originator_id == ERASURES.name], MemoryStore()
    store.insert_events(journal, advance=Advance(ERASURES.name, None, Head(len(journal), b"")))
    entries = [parsed(record)[0].get("facts", {}) for record in journal]
    [target, *_] = [each for facts in entries if facts.get("quiet") for each in facts["targets"]]
    stream, [version, *_] = StreamId.parse(target["stream"]), versions_in(target["versions"])
    assert ErasedVersions(store).include(stream, version)


def test_an_unusual_id_keeps_its_stream_and_its_file():
    name = StreamId("Ácme", "session", f"\0\x1f\x7f%/ {'long' * 30}", 2).name
    assert name == f"Ácme/session/%00%1F%7F%25%2F {'long' * 30}/2"
    assert file_name(name) == (
        "cme-session-00-1f-7f-25-2f-longlonglonglonglonglonglonglonglongl"
        "-26801ea68fd6ba049199e4f49226fdfb.jsonl"
    )


def test_a_keyed_message_keeps_its_fingerprint_whatever_the_order_of_its_fields():
    message = Message("user", (Text("é"),), extra={"b": 1.5, "a": None})
    assert b64encode(fingerprint([message])) == b"p1vNs5SPY10caDeiOt4F67Wr"


def test_the_first_revision_keeps_the_words_that_recorded_calls_were_sent():
    def result(id, *content, **fields):
        return Message("tool", (ToolResult(id, content, **fields),))

    conversation = [
        Message("user", (Media("video", "video/mp4", url="https://example.com/a"),)),
        calls("silent", "late", "lost"),
        result("silent", is_error=True),
        result("late", Text("?"), outcome="unknown"),
        user("well?"),
        Message("tool", (ToolResult("late", (Text("done"),), outcome="late"),), name="refund"),
        result("stray", Text("no"), is_error=True),
        Message.system("Be brief."),
    ]
    sent = repr([formats.render(format, conversation) for format in formats.FORMATS])
    for words in (
        "[Video omitted: video/mp4]",
        "Error: the tool failed and gave no output.",
        "No result was recorded for this call. It may or may not have run.",
        "[Correction: the outcome of tool call late (refund) was reported as unknown. "
        "Its result came late:]",
        "[The error of tool call stray, which is not shown in this conversation:]",
        "[System message]",
    ):
        assert words in sent


def test_a_checkpoint_keeps_its_rarer_tags():
    saver = LedgerSaver(ledger := Ledger("memory://"))
    reply, asked = AIMessage(["In two", " blocks."], id="r"), {"role": "user", "content": "Why?"}
    copies = [reply, "In two\n blocks.", "In two blocks.", {1: "one"}, asked]
    values = {"messages": [reply, asked], "copies": copies}
    checkpoint = empty_checkpoint() | {"channel_values": values}
    config = saver.put({"configurable": {"thread_id": "t"}}, checkpoint, {}, {})

    [stored] = ledger.events(type="turnledger.langgraph.checkpointed")
    first, second = (message.version for message in ledger.session("t").history())
    assert stored.data.values["copies"] == [
        {"$message": first},
        {"$text": first},
        {"$joined": first},
        {"$pairs": [[1, "one"]]},
        {"$dict": second},
    ]
    assert LedgerSaver(ledger).get(config)["channel_values"] == values
