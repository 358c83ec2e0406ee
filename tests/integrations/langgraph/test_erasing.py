import json
import operator
import re
from collections import deque
from functools import partial
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import add_messages
from langgraph.types import Command

from support.adapters import bytes_on_disk, damage_last_event, erasure_failing
from support.graphs import CONFIG, a_task_for_each_call, agent, chain, holds, model, say, texts
from turnledger import Erased, InvalidArgument, Ledger, Message
from turnledger.integrations.langgraph import LedgerSaver

SECRET = "My card is under the doormat"
PICTURE = {"type": "image_url", "image_url": {"url": "https://example.com/swordfish.png"}}
FORK = {"configurable": {"thread_id": "fork"}}


class Copying(TypedDict):
    messages: Annotated[list, add_messages]
    question: str


class Wrapped(TypedDict):
    messages: Annotated[list, lambda old, new: add_messages(old, new)]


class Plain(TypedDict):
    messages: Annotated[list, operator.add]


def erase(ledger, index):
    ledger.erase(session_id="t", versions=[ledger.session("t").history()[index].version])


def copying(saver):
    return chain(saver, lambda s: {"question": s["messages"][0].text}, model, state=Copying)


@pytest.mark.parametrize(
    "build",
    [agent, copying, lambda s: chain(s, agent()), lambda s: agent(s, state=Wrapped)],
    ids=["agent", "copied to a channel", "subgraph", "own reducer"],
)
def test_an_erased_message_is_in_no_checkpoint_or_write_and_the_thread_goes_on(
    ledger, saver, build
):
    graph = build(saver)
    secret, _ = say(graph, SECRET)
    checkpoints = len(list(saver.list(CONFIG)))
    erase(ledger, 0)
    assert not holds(ledger, "doormat")
    assert len(list(saver.list(CONFIG))) == checkpoints
    said = say(graph, "Go on")
    assert said[0] == HumanMessage("[erased]", id=secret.id)
    assert texts(said) == texts(ledger.resume("t").history())
    assert ledger.verify().ok


@pytest.mark.parametrize("state", [Copying, Wrapped, Plain])
@pytest.mark.parametrize(
    "secret",
    [
        "swordfish",
        ["user", "swordfish"],
        ("user", [PICTURE]),
        {"role": "user", "content": [{"type": "text", "text": "Card swordfish"}, PICTURE]},
        {"role": "user", "content": "Hello", "name": "swordfish"},
        {"role": "assistant", "tool_calls": [{"id": "c", "name": "f", "args": {"n": "swordfish"}}]}
        | {"content": ""},
    ],
)
def test_a_message_is_erased_whatever_form_it_came_in(ledger, saver, state, secret):
    graph = chain(saver, lambda _: {}, state=state)
    graph.invoke({"messages": [secret]}, CONFIG)
    assert holds(ledger, "swordfish")
    erase(ledger, 0)
    assert not holds(ledger, "swordfish")
    for call in ledger.session("t").open_calls:
        ledger.session("t").decide(call, approved=False)
    said = graph.invoke({"messages": [("user", "Go on")]}, CONFIG)["messages"]
    context = ledger.session("t").context()
    assert len(said) == len(context)
    assert texts(message for message in context if not message.result) == ["[erased]", "Go on"]


def test_an_erased_call_leaves_its_arguments_in_no_task_or_interrupt(ledger, saver):
    graph = agent(saver, route=a_task_for_each_call)
    say(graph, "cancel 54321")
    graph.invoke(Command(resume="yes"), CONFIG)
    assert holds(ledger, "May I cancel 12345 lecnac")
    erase(ledger, 1)
    assert not holds(ledger, "lecnac")
    said = say(graph, "Go on")
    assert said[1].tool_calls[0]["id"] == said[2].tool_call_id
    assert len(list(graph.get_state_history(CONFIG))) == 8


def test_a_copy_is_erased_though_its_lone_surrogate_was_replaced(ledger, saver):
    say(copying(saver), f"{SECRET} \ud800")
    erase(ledger, 0)
    assert not holds(ledger, "doormat")


@pytest.mark.parametrize("args", [{"key": f"{SECRET} \ud800"}, {"\ud800": SECRET}])
def test_copied_arguments_are_erased_though_a_lone_surrogate_was_replaced(ledger, saver, args):
    reply = AIMessage("", tool_calls=[{"id": "c", "name": "f", "args": args}])
    nodes = lambda _: {"messages": [reply]}, lambda _: {"question": reply.tool_calls[0]}
    say(chain(saver, *nodes, state=Copying), "Hello")
    assert holds(ledger, "doormat")
    erase(ledger, 1)
    assert not holds(ledger, "doormat")


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("make", [AIMessage, partial(ToolMessage, tool_call_id="c")])
def test_a_copy_of_text_in_several_blocks_reads_back_and_is_erased(ledger, saver, make, at_once):
    reply = make([SECRET[:11], PICTURE, {"type": "text", "text": SECRET[11:]}])
    said, copied = {"messages": [reply]}, {"question": reply.text}
    nodes = [lambda _: said | copied] if at_once else [lambda _: said, lambda _: copied]
    say(graph := chain(saver, *nodes, state=Copying), "Hello")
    assert graph.get_state(CONFIG).values["question"] == SECRET
    erase(ledger, 1)
    assert graph.get_state(CONFIG).values["question"] == "[erased]"
    assert not holds(ledger, "doormat")


@pytest.mark.parametrize("id", ["c", "", None])
def test_copies_of_calls_that_share_an_id_read_back_and_are_erased(ledger, saver, id):
    calls = [{"id": id, "name": "f", "args": {name: SECRET}} for name in "ab"]
    reply = AIMessage("", tool_calls=calls)
    nodes = lambda _: {"messages": [reply]}, lambda _: {"question": reply.tool_calls}
    say(graph := chain(saver, *nodes, state=Copying), "Hello")
    assert graph.get_state(CONFIG).values["question"] == reply.tool_calls
    erase(ledger, 1)
    assert [call["args"] for call in graph.get_state(CONFIG).values["question"]] == [{}, {}]
    assert not holds(ledger, "doormat")


@pytest.mark.parametrize(
    ("text", "copy"),
    [
        ("123-45-6789", lambda text: text),
        (SECRET, lambda text: f"Question: {text}\nAgain: {text}"),
        (SECRET, lambda text: {text, "other"}),
        (SECRET, lambda text: frozenset([text])),
        (SECRET, lambda text: deque([f"{text}?", 1])),
        (SECRET, lambda text: {text: 1, "other": [text]}),
    ],
)
def test_a_copy_anywhere_in_the_state_reads_back_and_is_erased(ledger, saver, text, copy):
    graph = chain(saver, lambda s: {"question": copy(s["messages"][0].text)}, state=Copying)
    say(graph, text)
    assert graph.get_state(CONFIG).values["question"] == copy(text)
    erase(ledger, 0)
    assert graph.get_state(CONFIG).values["question"] == copy("[erased]")
    assert not holds(ledger, text)


class Ticket(Copying):
    customer: str


def asking(state):
    return {"messages": [("user", state["question"])]}


def test_erasing_a_graphs_input_leaves_the_channels_that_came_with_it(ledger, saver):
    graph = chain(saver, asking, model, state=Ticket)
    graph.invoke({"question": SECRET, "customer": "c-17"}, CONFIG)
    erase(ledger, 0)
    values = graph.get_state(CONFIG).values
    assert (values["customer"], values["question"]) == ("c-17", "[erased]")
    assert not holds(ledger, "doormat")


def test_the_checkpoint_that_a_thread_stands_on_is_not_erased_unasked(ledger, saver):
    chain(saver, lambda _: {}, state=Ticket).invoke(
        {"question": SECRET, "customer": "c-17"}, CONFIG
    )
    ledger.session("t").append(Message.user(SECRET))
    with pytest.raises(InvalidArgument, match="Add versions"):
        erase(ledger, 0)
    assert saver.get(CONFIG)["channel_values"]["customer"] == "c-17"


def test_a_copy_from_an_earlier_turn_is_refused_with_the_versions_that_hold_it(ledger, saver):
    graph = chain(saver, model, state=Ticket)
    graph.invoke({"messages": ["Hello"], "question": f"Note: {SECRET}", "customer": "c-17"}, CONFIG)
    say(graph, "More")
    say(graph, SECRET)
    asked = ledger.session("t").history()[4].version
    with pytest.raises(InvalidArgument, match="nothing was erased") as refusal:
        ledger.erase(session_id="t", versions=[asked])
    assert ledger.session("t").history()[4].text == SECRET
    holders = json.loads(re.search(r"\[.*\]", str(refusal.value))[0])
    ledger.erase(session_id="t", versions=[asked, *holders])
    values = graph.get_state(CONFIG).values
    assert (values["customer"], values["question"]) == ("c-17", "Note: [erased]")
    assert not holds(ledger, "doormat")
    assert texts(say(graph, "Go on")) == texts(ledger.session("t").context())


def test_an_encrypted_message_is_erased_only_if_the_state_can_hold_no_copy(ledger):
    saver = LedgerSaver(ledger, serde=EncryptedSerializer.from_pycryptodome_aes(key=bytes(16)))
    say(graph := agent(saver), SECRET)
    erase(ledger, 0)
    assert texts(graph.get_state(CONFIG).values["messages"]) == ["[erased]", "Reply 1"]
    saver.delete_thread("t")

    say(copying(saver), SECRET)
    with pytest.raises(InvalidArgument, match="Erase the session whole"):
        erase(ledger, 0)
    ledger.session("t").fork("fork")
    say(copying(saver), "More of it")
    saver.delete_thread("t")
    assert saver.get(CONFIG) is None


def test_a_route_that_is_also_a_message_outlives_its_erasure(ledger, saver):
    say(graph := copying(saver), "FINISH")
    erase(ledger, 0)
    assert graph.get_state(CONFIG).values["question"] == "FINISH"


def test_a_run_that_is_under_way_does_not_bring_an_erased_message_back(ledger, saver):
    with pytest.raises(Erased):
        say(chain(saver, lambda state: erase(ledger, 0), model), SECRET)
    assert not holds(ledger, "doormat")
    assert texts(ledger.session("t").context()) == ["[erased]"]


def test_erasing_a_message_erases_its_edits(ledger, saver):
    graph = agent(saver)
    secret, _ = say(graph, SECRET)
    graph.update_state(CONFIG, {"messages": [HumanMessage(f"{SECRET}!", id=secret.id)]})
    erase(ledger, 0)
    assert not holds(ledger, "doormat")
    assert texts(say(graph, "Go on"))[:2] == ["[erased]", "Reply 1"]


def test_a_thread_outlives_the_erasure_of_its_older_events(clock):
    ledger = Ledger("memory://", clock=clock)
    graph = agent(LedgerSaver(ledger))
    say(graph, SECRET)
    clock.advance(60)
    say(graph, "Newer")
    ledger.erase(before=clock.now)
    expected = ["[erased]", "[erased]", "Newer", "Reply 3", "Go on", "Reply 5"]
    assert texts(say(graph, "Go on")) == texts(ledger.session("t").history()) == expected


def test_deleting_a_thread_erases_it_and_frees_its_id_for_every_saver(ledger, saver):
    other = agent(LedgerSaver(ledger))
    say(other, SECRET)
    saver.delete_thread("t")
    assert not (holds(ledger, "doormat") or ledger.exists("t") or ledger.search("card"))
    saver.put(CONFIG, empty_checkpoint(), {}, {})
    assert len(list(other.checkpointer.list(CONFIG))) == 1
    assert ledger.verify().ok


@pytest.mark.parametrize("reused", [False, True])
def test_deleting_a_thread_spares_what_a_fork_inherits_until_that_goes_too(ledger, saver, reused):
    graph = agent(saver)
    shared = say(graph, "Shared words")
    ledger.session("t").fork("fork")
    say(graph, SECRET)
    saver.delete_thread("t")
    assert not holds(ledger, "doormat")
    assert saver.get(CONFIG) is None
    assert say(graph, "Go on", FORK)[:2] == shared
    if reused:
        say(graph, SECRET)
        saver.delete_thread("t")
        assert not holds(ledger, "doormat")
        assert texts(say(graph, "Afresh")) == ["Afresh", "Reply 1"]
    saver.delete_thread("fork")
    assert not holds(ledger, "Shared words")
    assert ledger.exists("t") == holds(ledger, "Afresh") == reused
    assert ledger.verify().ok


@pytest.mark.parametrize("cut_at", ["t", "fork", "last"])
def test_a_forks_delete_that_was_cut_short_still_erases_what_was_kept_for_it(cut_at):
    saver = LedgerSaver(ledger := Ledger("memory://"))
    say(agent(saver), "Shared words")
    ledger.session("t").fork("fork").fork("last")
    for id in ("t", "fork"):
        saver.delete_thread(id)
    with erasure_failing(cut_at):
        saver.delete_thread("last")
    saver.delete_thread("last")
    assert not ledger.sessions() and ledger.verify().ok


def test_a_fork_is_deleted_though_its_parent_is_damaged(on_disk, path):
    say(graph := agent(saver := LedgerSaver(on_disk)), "Shared words")
    on_disk.session("t").fork("fork")
    say(graph, SECRET, FORK)
    say(graph, "More")
    damage_last_event(path)
    saver.delete_thread("fork")
    assert SECRET.encode() not in bytes_on_disk(path)


@pytest.mark.parametrize("given", [{}, {"log": ["in"]}])
def test_erasing_an_input_never_takes_what_a_delta_channel_is_read_from(ledger, given):
    def extend(log, updates):
        return log + [entry for update in updates for entry in update]

    class Logging(Copying):
        log: Annotated[list, DeltaChannel(extend, snapshot_frequency=5)]

    def ask(state):
        return {"messages": [("user", state["question"])], "log": ["asked"]}

    graph, refused = chain(LedgerSaver(ledger), ask, state=Logging), []
    for n in range(7):
        log = graph.invoke({"question": f"{SECRET}, number {n}", **given}, CONFIG)["log"]
    for n in range(7):
        try:
            erase(ledger, n)
        except InvalidArgument:
            refused.append(n)
        assert graph.get_state(CONFIG).values["log"] == log
        assert holds(ledger, f"number {n}") == (n in refused)
    assert 0 not in refused and 6 in refused  # A snapshot has taken the first one's place.
