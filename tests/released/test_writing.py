"""A store from any release can be carried on with."""

import asyncio

import pytest
from agents.testing import assistant_message
from langgraph.types import Command
from pydantic_ai import DeferredToolResults, TextPart

from released import answers, frameworks
from released.acme import Budget, Granted
from released.stories import imports, sessions, work
from support.guarding import Scripted, ask
from support.validators import problems
from turnledger import ContextGuard, KeyReused, Message


def head(ledger):
    return ledger.health().head


@pytest.mark.long
def test_every_session_goes_on_and_is_found_by_what_is_new(old, release, kind):
    for tenant in map(old.for_tenant, answers.TENANTS):
        went_on = {go_on(tenant, info.id) for info in tenant.sessions(limit=None)}
        assert {hit.session_id for hit in tenant.search("xylophone", limit=100)} == went_on
        assert tenant.verify().ok
    assert old.verify(anchor=release / kind / "anchor.json").ok


def go_on(ledger, id):
    session, model = ledger.session(id), Scripted()
    if session.status == "archived":
        session = session.fork()
    for call in session.open_calls:
        if call.state == "waiting":
            session.decide(call, approved=False)
        else:
            session.resolve(call)
    session.append(Message.user("And the xylophone?"))
    ask(ContextGuard(100_000), session, model)
    assert [ledger.request(session.id, ledger.calls(session.id)[-1].number)] == model.requests
    assert ledger.resume(session.id).context() == session.context()
    assert not problems("anthropic", session.render("anthropic"))
    return session.id


def test_a_key_or_an_import_that_is_repeated_adds_nothing(old):
    before, session = head(old), old.session("support")
    assert session.append(sessions.FIRST_REQUEST, key="first").duplicate
    assert session.inject(sessions.TIER, key="tier").duplicate
    with pytest.raises(KeyReused):
        session.append(Message.user("Something else"), key="first")
    assert old.work("quotas").note(*work.LEARNING, key="learned").duplicate
    budget = old.aggregate(Budget, "refunds")
    assert budget.execute(lambda _: [Granted(5000)], key="grant", content=5000).duplicate
    imports.every_format(old)
    assert old.session("billing").handoff().id == "billing-2"
    assert old.work("quotas").delegate("T2", agent="biller").labels["turnledger.task"] == "T2"
    assert head(old) == before


def test_a_work_goes_on(old):
    quotas = old.work("quotas")
    for task in quotas.state.ready:
        quotas.start(task)
        quotas.complete(task, evidence="Done")
    quotas.finish()
    assert old.work("quotas").state.status == "finished"


def test_each_framework_goes_on(old):
    _, [request] = frameworks.openai_turn(old, "Thanks", [assistant_message("Welcome.")])
    assert request["input"][0]["content"] == "Where is my wardrobe?"

    approved = DeferredToolResults(approvals={"c2": True})
    turn = frameworks.pydantic_turn(old, None, [TextPart("Gone.")], deferred_tool_results=approved)
    assert asyncio.run(turn).output == "Gone."
    assert old.resume("pydantic").context()[-2].text == "Order 17 is cancelled."

    frameworks.graph(old).invoke(Command(resume="yes"), frameworks.thread("graph"))
    assert old.resume("graph").context()[-2].text == "the answer was yes"

    frameworks.pausing_graph(old).invoke(None, frameworks.thread("graph-paused"))
    assert "refunded" in [message.text for message in old.resume("graph-paused").history()]


def test_erasure_follows_the_sources_that_were_recorded(old):
    def holds(text):
        return text in repr(list(old.events()))

    assert holds("Never drop a table")
    old.erase(session_id="billing", versions=[3])
    assert not holds("Never drop a table") and holds("Use MySQL") and old.verify().ok
