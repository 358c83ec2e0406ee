"""LangGraph threads that ran as turns: with a denial and pruned checkpoints, or encrypted."""

from collections import deque

from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import MessagesState

from released.frameworks import thread
from support.graphs import agent, chain, say
from turnledger.integrations.langgraph import with_ledger

KEY = bytes(range(16))


class Quoting(MessagesState):
    copies: list


def denied_and_pruned(ledger):
    graph, config = with_ledger(agent(interrupt_before=["tools"]), ledger), thread("graph-denied")
    say(graph, "Please refund my harp", config)
    ledger.session("graph-denied").decide("refund", approved=False)
    graph.invoke(None, config)
    graph.checkpointer.prune(["graph-denied"])

    text = "Where is my harp?"
    copies = [f"Question: {text}", {text}, frozenset([text]), deque([text]), {text: 1}]
    graph = with_ledger(chain(None, lambda _: {"copies": copies}, state=Quoting), ledger)
    say(graph, text, thread("graph-quoting"))
    assert graph.get_state(thread("graph-quoting")).values["copies"] == copies


def encrypted(ledger):
    graph = with_ledger(agent(), ledger, serde=EncryptedSerializer.from_pycryptodome_aes(key=KEY))
    say(graph, "Please lookup my harp", thread("graph-encrypted"))
