import asyncio
import random
from dataclasses import replace

import pytest
from pydantic_ai import BinaryImage, DeferredToolRequests, ImageUrl, UserError
from pydantic_ai import messages as m
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import ConversationConflict, InMemoryConversationStore

from support.adapters import (
    SEEDS,
    awaiting,
    bytes_on_disk,
    damage_last_event,
    erasure_failing,
    times_stored,
)
from turnledger import Ledger, Message
from turnledger.integrations.pydantic_ai import LedgerConversationStore, delete

PICTURE = BinaryImage(b"\xff\xfe\xfd picture", media_type="image/png")


def asked(*content, **fields):
    return m.ModelRequest(
        [m.UserPromptPart(content[0] if len(content) == 1 else content)], **fields
    )


def answered(text):
    return m.ModelResponse([m.TextPart(text)])


def calling(args=None):
    return m.ModelResponse([m.ToolCallPart("refund", args, "c1")])


def returning(content, **fields):
    return m.ModelRequest([m.ToolReturnPart("refund", content, "c1", **fields)])


def samples():
    searched = m.NativeToolCallPart("web_search", {"q": "x"}, "n1", provider_name="p")
    return [
        asked("yes", instructions="Be kind.", metadata={"a": [1.0, True]}),
        m.ModelRequest(
            [m.UserPromptPart(["a\0b", PICTURE, ImageUrl("https://example.com/a.png")])]
        ),
        m.ModelRequest([m.SystemPromptPart("Be brief."), m.UserPromptPart("")]),
        m.ModelRequest([]),
        m.ModelRequest([m.ToolAvailabilityDeltaPart(tools_added=["refund"])]),
        answered("yes"),
        m.ModelResponse([m.ThinkingPart("hm", signature="s"), searched, m.FilePart(PICTURE)]),
        m.ModelResponse([]),
        calling({"order": 17}),
        calling('{"order": 17'),
        returning({"ok": [1, None]}),
        returning(["see", PICTURE]),
        returning(None, outcome="interrupted"),
        returning("no", outcome="denied"),
    ]


async def stored(store, id, *messages, scope=None, **fields):
    conversation = await store.load(id) or Conversation(conversation_id=id)
    conversation.messages += messages
    await store.save(replace(conversation, **fields), scope=scope)


async def texts(store, id):
    messages = (await store.load(id)).messages
    return [part.content for message in messages for part in message.parts]


async def operate(store, seed, messages):
    chance = random.Random(seed)
    id, other = chance.choices("abc", k=2)
    scope, at = chance.choice([None, None, "alice", "alice", "bob"]), chance.randint(0, 4)
    record = await store.read_record(id)
    revision = record.revision if record and chance.random() < 0.9 else "stale"
    new = chance.choices(messages, k=chance.randint(0, 4))
    match chance.choices(range(7), [8, 2, 3, 3, 5, 2, 2])[0]:
        case 0:
            loaded = await store.load(id, scope=scope, limit=chance.choice([None, None, 2]))
            conversation = loaded or Conversation(conversation_id=id)
            conversation.messages += new
            if chance.random() < 0.2:
                calls = messages[8].tool_calls
                conversation.deferred_tool_requests = DeferredToolRequests(approvals=calls)
            return len(await store.save(conversation, scope=scope))
        case 1:
            kept = (await store.load(id)).messages[:at] if record else []
            edited = Conversation(messages=kept + new, conversation_id=id, revision=revision)
            return len(await store.save(edited, scope=scope))
        case 2:
            return (await store.branch(id, at=at, expected_revision=revision)).messages
        case 3 if record and record.branches:
            tip = chance.choice(record.branches)
            return (await store.branch(id, from_entry=tip, expected_revision=revision)).messages
        case 4:
            options = {"scope": scope, "source_scope": None, "at": chance.choice([at, None])}
            return (await store.fork(id, new_conversation_id=other, **options)).messages
        case 5:
            details = chance.choice([{"title": "T"}, {"title": None}, {"metadata": {"n": at}}])
            return (await store.update(id, scope=scope, **details)).title
        case 6:
            return await store.delete(id, scope=scope)


async def observe(store, seed, messages):
    try:
        seen = [await operate(store, seed, messages)]
    except UserError as error:
        seen = [type(error)]
    for r in await store.list_conversations():
        lines = [await store.read_history(tip) for tip in (r.head_id, *r.branches)]
        seen += [r.conversation_id, r.scope, r.forked_from, r.title, r.metadata, r.usage]
        seen += [r.deferred_tool_requests, [[entry.message for entry in line] for line in lines]]
        seen += [(await store.load(r.conversation_id)).messages]
    return seen + [r.conversation_id for r in await store.list_conversations(scope="bob", limit=1)]


async def compare(ledger, seed, steps):
    theirs, messages = InMemoryConversationStore(), samples()
    ours = [LedgerConversationStore(ledger), LedgerConversationStore(ledger)]
    for step in range(seed * 1000, seed * 1000 + steps):
        expected = await observe(theirs, step, messages)
        assert await observe(ours[step % 3 % 2], step, messages) == expected
    assert ledger.verify().ok
    assert {i.id for i in ledger.sessions()} == {
        record.conversation_id for record in await theirs.list_conversations()
    }


@pytest.mark.parametrize("seed", SEEDS)
@awaiting
async def test_any_operations_give_the_answers_of_the_frameworks_own_store(seed):
    await compare(Ledger("memory://"), seed, 40)


@awaiting
async def test_the_answers_are_the_same_on_a_database(database_url):
    with Ledger(database_url) as ledger:
        await compare(ledger, 7, 20)


@awaiting
async def test_every_kind_of_message_renders_and_a_file_is_stored_once():
    ledger = Ledger("memory://")
    await stored(LedgerConversationStore(ledger), "a", *samples())
    for format in ("anthropic", "openai-chat", "openai-responses"):
        assert "//79IHBpY3R1cmU=" in str(ledger.session("a").render(format))
    assert times_stored(ledger, "IHBpY3R1cmU") == 3


@awaiting
async def test_a_lone_surrogate_is_replaced():
    await stored(store := LedgerConversationStore(Ledger("memory://")), "a", asked("a\ud800"))
    assert await texts(store, "a") == ["a\ufffd"]


@awaiting
async def test_of_two_saves_from_one_revision_one_wins_whole(on_disk):
    stores = [LedgerConversationStore(on_disk), LedgerConversationStore(on_disk)]
    await stored(stores[0], "a", asked("first"))
    copies = [await store.load("a") for store in stores]
    for n, copy in enumerate(copies):
        copy.messages.append(answered(f"rival-{n}"))
    saves = (store.save(copy) for store, copy in zip(stores, copies, strict=True))
    outcomes = await asyncio.gather(*saves, return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {list, ConversationConflict}
    assert times_stored(on_disk, "rival-") == 1


@awaiting
async def test_forks_and_branches_copy_no_message_and_the_live_context_follows():
    store = LedgerConversationStore(ledger := Ledger("memory://"))
    await stored(store, "a", asked("shared"), answered("one"), scope="alice")
    fork = await store.fork("a", new_conversation_id="b")
    left = await store.branch("b", at=1, expected_revision=fork.revision)
    assert [message.text for message in ledger.resume("b").context()] == ["shared"]
    (tip,) = (await store.read_record("b")).branches
    await store.branch("b", from_entry=tip, expected_revision=left.revision)

    assert [message.text for message in ledger.resume("b").context()] == ["shared", "one"]
    assert (times_stored(ledger, "'shared'"), times_stored(ledger, "'one'")) == (1, 1)
    assert (ledger.info("b").parent, ledger.info("b").user) == ("a", "alice")
    assert (await LedgerConversationStore(ledger).read_entry(tip)).message.text == "one"


@awaiting
async def test_a_delete_erases_what_no_other_conversation_reaches_and_frees_the_id(on_disk, path):
    store = LedgerConversationStore(on_disk)
    await stored(
        store, "a", asked("all-share"), calling({"n": "mid-exchange"}), returning("only-a")
    )
    await store.fork("a", at=2, new_conversation_id="b")
    await stored(store, "b", returning("only-b"))
    await store.fork("b", at=2, new_conversation_id="c")
    kept = (await store.load("c")).messages

    for id in "ab":
        await store.delete(id)
        assert f"only-{id}".encode() not in bytes_on_disk(path)
        assert (await LedgerConversationStore(on_disk).load("c")).messages == kept
    await stored(store, "a", asked("anew"))
    assert [hit.session_id for hit in on_disk.search("share")] == ["c"]
    await store.delete("c")

    assert not any(text in bytes_on_disk(path) for text in (b"all-share", b"mid-exchange"))
    assert await texts(store, "a") == ["anew"] and on_disk.verify().ok


@pytest.mark.parametrize("archived", [False, True])
@awaiting
async def test_a_fork_that_the_ledger_made_outlives_a_delete(archived):
    store = LedgerConversationStore(ledger := Ledger("memory://"))
    await stored(store, "a", asked("shared"))
    fork = ledger.session("a").fork("retry")
    if archived:
        fork.archive()
    await store.delete("a")
    assert [message.text for message in ledger.session("retry").context()] == ["shared"]


@pytest.mark.parametrize("archived", ["b", "ab", "c", "abc"])
@awaiting
async def test_what_an_archived_fork_reaches_stays_until_it_is_deleted_too(on_disk, path, archived):
    store = LedgerConversationStore(on_disk)
    request = asked("all-share", instructions="shared-orders")
    await stored(store, "a", request, calling({"n": "mid-exchange"}), returning("only-a"))
    await store.update("a", title="title-of-a")
    await store.fork("a", at=2, new_conversation_id="b")
    await stored(store, "b", returning("only-b"))
    await store.fork("b", at=2, new_conversation_id="c")
    await stored(store, "c", returning("only-c"))
    kept = {id: (await store.load(id)).messages for id in "abc"}
    for id in archived:
        on_disk.session(id).archive()

    for id in "abc":
        await store.delete(id)
        await store.delete(id)
        del kept[id]
        assert f"only-{id}".encode() not in bytes_on_disk(path)
        fresh = LedgerConversationStore(on_disk)
        assert await fresh.load(id) is None
        assert {id: (await fresh.load(id)).messages for id in kept} == kept
        assert {record.conversation_id for record in await fresh.list_conversations()} == set(kept)

    shared = b"all-share", b"mid-exchange", b"shared-orders", b"title-of-a"
    assert not any(text in bytes_on_disk(path) for text in shared)
    assert not on_disk.sessions() and on_disk.verify().ok


@pytest.mark.parametrize("order", ["abc", "ac"])
@awaiting
async def test_what_was_kept_for_a_copy_of_a_copy_goes_with_it(order):
    store = LedgerConversationStore(ledger := Ledger("memory://"))
    await stored(store, "a", asked("all-share"))
    for lender, id in ("ab", "bc"):
        ledger.create(id)  # A session that is there already cannot inherit, and so copies.
        await store.fork(lender, new_conversation_id=id)
    ledger.session("c").archive()
    if "b" in order:
        ledger.session("b").archive()
    for id in order:
        await store.delete(id)
    assert {info.id for info in ledger.sessions()} == {"b"} - set(order)
    assert "b" in order or await texts(store, "b") == ["all-share"]


@pytest.mark.parametrize("forks_back", [False, True])
@awaiting
async def test_an_id_is_free_while_an_archived_fork_reaches_its_session(on_disk, path, forks_back):
    store = LedgerConversationStore(on_disk)
    await stored(store, "a", asked("all-share"), answered("only-a"), scope="alice")
    await store.fork("a", at=1, new_conversation_id="b")
    on_disk.session("b").archive()
    await store.delete("a")
    assert on_disk.resume("a").context() == []
    with pytest.raises(ConversationConflict):
        await stored(store, "a", asked("not hers"), scope="bob")

    if forks_back:
        await store.fork("b", new_conversation_id="a")
    await stored(store, "a", asked("anew"), scope="alice")
    assert await texts(store, "b") == ["all-share"]
    await store.delete("b")

    assert await texts(store, "a") == ["all-share"] * forks_back + ["anew"]
    assert (b"all-share" in bytes_on_disk(path)) == forks_back


@awaiting
async def test_a_fork_that_was_cut_short_can_be_made_again(monkeypatch):
    store = LedgerConversationStore(Ledger("memory://"))
    await stored(store, "a", asked("shared"))
    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):
        broken.setattr("turnledger.integrations.pydantic_ai.conversations.borrow", lambda *_: 1 / 0)
        await store.fork("a", new_conversation_id="b")
    assert [record.conversation_id for record in await store.list_conversations()] == ["a"]
    await store.fork("a", new_conversation_id="b")
    assert await texts(store, "b") == ["shared"]


@awaiting
async def test_a_delete_that_was_cut_short_is_finished_by_the_next(monkeypatch):
    store = LedgerConversationStore(ledger := Ledger("memory://"))
    await stored(store, "a", asked("hi"))
    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):
        broken.setattr(delete, "sharers_of", lambda *_: 1 / 0)
        await store.delete("a")
    assert await store.load("a") is None
    with pytest.raises(ConversationConflict, match="delete it again"):
        await stored(store, "a", asked("anew"))
    await store.delete("a")
    assert not ledger.exists("a")


@pytest.mark.parametrize("cut_at", "abc")
@awaiting
async def test_a_forks_delete_that_was_cut_short_still_erases_what_was_kept_for_it(cut_at):
    store = LedgerConversationStore(ledger := Ledger("memory://"))
    await stored(store, "a", asked("shared"))
    await store.fork("a", new_conversation_id="b")
    await stored(store, "b", answered("shared too"))
    await store.fork("b", new_conversation_id="c")
    for id in "bc":
        ledger.session(id).archive()
    for id in "ab":
        await store.delete(id)
    with erasure_failing(cut_at):
        await store.delete("c")
    await store.delete("c")
    assert not ledger.sessions() and ledger.verify().ok


@awaiting
async def test_an_archived_fork_is_deleted_though_its_parent_is_damaged(on_disk, path):
    store = LedgerConversationStore(on_disk)
    await stored(store, "a", asked("shared"))
    await store.fork("a", new_conversation_id="b")
    await stored(store, "b", answered("only-b"))
    on_disk.session("b").archive()
    await stored(store, "a", answered("more"))
    damage_last_event(path)
    await LedgerConversationStore(on_disk).delete("b")
    assert b"only-b" not in bytes_on_disk(path)


@awaiting
async def test_erasing_a_message_reaches_its_envelope_and_its_deferred_copy(on_disk, path):
    store, call = LedgerConversationStore(on_disk), calling({"card": "4111-1111"})
    paused = DeferredToolRequests(approvals=call.tool_calls)
    request = asked("hi", instructions="Her pin is 9876-5432")
    await stored(store, "a", request, call, deferred_tool_requests=paused, scope="alice")
    await store.fork("a", new_conversation_id="b")
    assert on_disk.info("a").status == on_disk.info("b").status == "waiting"

    on_disk.erase(session_id="a", versions=[m.version for m in on_disk.session("a").context()])

    assert not any(text in bytes_on_disk(path) for text in (b"4111-1111", b"9876-5432"))
    for id in "ab":
        assert (await store.load(id, scope="alice")).messages[0].parts[0].content == "[erased]"


@awaiting
async def test_a_compacted_session_still_loads_whole_and_stays_compacted():
    store = LedgerConversationStore(ledger := Ledger("memory://"))
    await stored(store, "a", asked("1"), answered("2"), asked("3"), answered("4"))
    ledger.session("a").compact(lambda request: "earlier", keep_turns=1)
    await stored(store, "a", asked("5"))
    assert await texts(LedgerConversationStore(ledger), "a") == ["1", "2", "3", "4", "5"]
    assert [message.text for message in ledger.session("a").context()] == ["earlier", "3", "4", "5"]


@awaiting
async def test_another_programs_session_is_neither_read_overwritten_nor_deleted():
    store = LedgerConversationStore(ledger := Ledger("memory://"))
    ledger.create("a").append(Message.user("theirs"))
    assert await store.load("a") is None
    with pytest.raises(ConversationConflict, match="did not write"):
        await stored(store, "a", asked("ours"))
    await store.delete("a")
    assert ledger.session("a").version == 2
