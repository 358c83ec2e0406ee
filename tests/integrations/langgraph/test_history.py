"""Copying, pruning and rolling back real threads, beyond what the conformance kit asks."""

import pytest
from langgraph.types import Command

from support.graphs import CONFIG, Delta, agent, chain, holds, live, say, texts
from turnledger import SessionExists
from turnledger.integrations.langgraph import LedgerSaver

COPY = {"configurable": {"thread_id": "copy"}}


def history(saver, config):
    return [(t.checkpoint, t.metadata, t.pending_writes) for t in saver.list(config)]


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("build", "resume"),
    [
        (agent, Command(resume="yes")),
        (lambda saver: chain(saver, agent()), Command(resume="yes")),
        (lambda saver: agent(saver, interrupt_before=["tools"]), None),
    ],
)
def test_a_copy_of_a_waiting_thread_waits_and_is_erased_with_it(ledger, build, resume, exists):
    graph = build(saver := LedgerSaver(ledger))
    say(graph, "Hello", {"configurable": {"thread_id": "t", "user_id": "alice"}})
    say(graph, "cancel doormat" if resume else "refund doormat")
    if exists:
        ledger.create("copy")
    saver.copy_thread("t", "copy")
    assert history(saver, COPY) == history(saver, CONFIG)
    assert (ledger.info("copy").status, ledger.info("copy").user) == ("waiting", "alice")
    with pytest.raises(SessionExists):
        saver.copy_thread("t", "copy")
    ledger.erase(session_id="t", versions=[ledger.session("t").open_calls[0].version])
    assert not holds(ledger, "tamrood")
    ledger.session("copy").decide(ledger.session("copy").open_calls[0].id, approved=False)
    assert graph.invoke(resume, COPY)["messages"][-1].text == "Reply 5"
    assert ledger.info("t").status == "waiting"


def test_a_pruned_delta_channel_keeps_its_value(ledger, saver):
    for text in ("One", "Two"):
        said = say(agent(saver, state=Delta), text)
    saver.prune(["t"])
    assert len(history(saver, CONFIG)) == 1
    later = say(agent(LedgerSaver(ledger), state=Delta), "Three")
    assert texts(later) == [*texts(said), "Three", "Reply 5"] == live(ledger)


def test_deleting_the_last_run_takes_the_live_context_back(ledger, saver):
    for run in ("One", "Two"):
        say(agent(saver), run, CONFIG | {"metadata": {"run_id": run}})
    saver.delete_for_runs(["Two"])
    assert live(ledger) == ["One", "Reply 1"]
    assert texts(say(agent(LedgerSaver(ledger)), "Three"))[2:] == ["Three", "Reply 3"]
