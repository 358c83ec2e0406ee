"""An adapter's delete is refused before it has changed the conversation."""

import pytest
from pydantic_ai import messages as m
from pydantic_ai.conversation import Conversation

from support.adapters import awaiting
from support.graphs import agent, say
from turnledger import Preserved
from turnledger.integrations.langgraph import LedgerSaver
from turnledger.integrations.pydantic_ai import LedgerConversationStore


@pytest.mark.parametrize("forked", [False, True])
def test_langgraph_deletes_no_preserved_thread(ledger, forked):
    saver = LedgerSaver(ledger)
    say(agent(saver), "evidence")
    if forked:
        ledger.session("t").fork("fork")
    ledger.preserve(session_id="t", reason="case 17")
    before = list(ledger.events())
    with pytest.raises(Preserved):
        saver.delete_thread("t")
    assert list(ledger.events()) == before


@awaiting
async def test_pydantic_ai_deletes_no_preserved_conversation(ledger):
    store, asked = LedgerConversationStore(ledger), m.ModelRequest([m.UserPromptPart("evidence")])
    await store.save(Conversation(conversation_id="c", messages=[asked]))
    ledger.preserve(session_id="c", reason="case 17")
    before = list(ledger.events())
    with pytest.raises(Preserved):
        await store.delete("c")
    assert list(ledger.events()) == before
