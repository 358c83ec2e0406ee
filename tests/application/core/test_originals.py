"""A summary is written again from the log, after an erasure or a summarizer's outage."""

import asyncio
import re

import pytest

from support.conversation import assistant, user
from support.guarding import Scripted, ask, chat, prose, replays
from turnledger import AsyncLedger, ContextGuard, Ledger, Summary
from turnledger.core import eraser


def sent(session):
    return str(session.render("anthropic"))


def origins(ledger, id="s"):
    return [event.data.origin for event in ledger.events(session_id=id, type="compacted")]


def version_of(session, text):
    return next(message.version for message in session.history() if message.text == text)


def references(request):
    """A perfect summarizer."""
    return "Kept: " + " ".join(sorted(set(re.findall(r"REF-\d+", request.text))))


def bob_quoting_alice(ledger):
    ledger.create(user="alice").remember("The office closes at five", shared=True)
    bob = ledger.create("s", user="bob")
    bob.inject(ledger.briefing(user="bob"))
    bob.append(user("I am allergic to nuts"), assistant("Booked as REF-1."))
    bob.remember("Order from the nut-free kitchen", kind="decision")
    bob.append(user("My locker is 4471"), assistant("Noted."), *chat(2, words=3))
    bob.compact(lambda request: request.text, keep_turns=1)
    assert "closes at five" in sent(bob)
    return bob


@pytest.mark.every_store
def test_erasing_alice_leaves_bob_his_own_words_and_decisions(ledger):
    bob = bob_quoting_alice(ledger)
    ledger.erase(user="alice")
    request = sent(bob)
    assert "allergic to nuts" in request and "nut-free kitchen" in request
    assert "closes at five" not in request and "[erased]" not in request
    assert sent(ledger.resume("s")) == request
    assert origins(ledger) == ["", "restored"]
    assert ledger.verify().ok


def test_erasure_follows_a_restored_summary_to_each_message_that_it_quotes(ledger):
    bob = bob_quoting_alice(ledger)
    ledger.erase(user="alice")
    assert "4471" in sent(bob)
    ledger.erase(session_id="s", versions=[version_of(bob, "My locker is 4471")])
    assert "4471" not in str(bob.history())
    assert "4471" not in sent(bob) and "allergic" in sent(bob)


def test_what_was_retracted_or_cleared_does_not_come_back(ledger):
    session = ledger.create("s")
    session.append(user("said before clearing"), assistant("a"))
    session.commit(lambda batch: batch.clear())
    session.append(
        *map(user, ["taken back", "placed and dropped", "secret", "kept"]), assistant("a")
    )
    session.retract([version_of(session, "taken back")])
    session.compact(keep_turns=0)
    again = version_of(session, "placed and dropped")
    session.commit(lambda batch: batch.place([*(m.version for m in batch.context()), again]))
    session.retract([again])
    ledger.erase(session_id="s", versions=[version_of(session, "secret")])
    assert re.findall("The user said: (.*)", session.context()[0].text) == ["kept"]


def test_a_sound_earlier_summary_is_reused_and_its_messages_are_not_read_again(ledger):
    session = ledger.create("s", history=[user("first words"), assistant("a")])
    session.compact(lambda _: "A model's account.", keep_turns=0)
    session.append(user("secret"), user("kept"), assistant("a"))
    session.compact(keep_turns=0)
    ledger.erase(session_id="s", versions=[version_of(session, "secret")])
    assert "A model's account." in sent(session) and "first words" not in sent(session)


def test_restoring_is_in_no_other_writers_way(ledger):
    bob = bob_quoting_alice(ledger)
    with bob.turn(user("And lunch?")):
        ledger.erase(user="alice")
        assert "allergic" in sent(ledger.session("s"))
        bob.append(assistant("Soup."))
    ledger.erase(session_id="s", versions=[version_of(bob, "My locker is 4471")])
    ledger.session("s").context()
    bob.append(user("Thanks"))
    assert "allergic" in sent(bob)


def test_the_past_an_archive_and_a_summary_of_nothing_are_left_erased(ledger):
    session = ledger.create("s", history=[user("secret"), assistant("secret too")])
    session.compact(keep_turns=0)
    session.fork("archived").archive()
    ledger.erase(session_id="s", versions=[2])
    past = ledger.replay("s", version=4)
    assert [m.text for m in past.context() + ledger.session("archived").context()] == [
        "[erased]"
    ] * 2
    ledger.erase(session_id="s", versions=[3])
    assert [message.text for message in session.context()] == ["[erased]"]
    assert origins(ledger) == [""]


def test_a_pinned_summary_stays_pinned(ledger):
    bob = bob_quoting_alice(ledger)
    bob.pin(bob.context()[0])
    ledger.erase(user="alice")
    summary = bob.context()[0]
    assert not summary.erased and bob.pinned == [summary.version]


def test_an_eraser_that_dies_halfway_leaves_nothing_to_quote(url, monkeypatch):
    with Ledger(url) as ledger:
        bob = bob_quoting_alice(ledger)
        locker, summary = version_of(bob, "My locker is 4471"), bob.context()[0].version

        def die(scope, stream, versions, *rest):
            erase(scope, stream, ((summary, summary),), *rest)
            raise KeyboardInterrupt

        erase = eraser._erase
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(eraser, "_erase", die)
            ledger.erase(session_id="s", versions=[locker])
        assert "allergic" in sent(bob) and "4471" not in sent(bob)


@pytest.mark.parametrize("when", ["held", "delivered", "compacted"])
def test_an_erased_handoff_briefing_is_restored_with_its_pins_and_decisions(ledger, when):
    old = bob_quoting_alice(ledger)
    old.append(user("Deliver to gate 9"), assistant("Yes."))
    old.pin(version_of(old, "Deliver to gate 9"))
    new = old.handoff("next")
    if when == "held":
        ledger.erase(user="alice")
    new.append(user("What now?"), assistant("Lunch."))
    if when == "compacted":
        new.compact(lambda request: request.text, keep_turns=0)
    if when != "held":
        assert "closes at five" in sent(new)
        ledger.erase(user="alice")
    request = sent(new)
    assert all(words in request for words in ("allergic", "nut-free", "gate 9", "4471"))
    assert "closes at five" not in request and "[erased]" not in request
    ledger.erase(session_id="s", versions=[version_of(old, "My locker is 4471")])
    assert "4471" not in str(new.history()) + sent(new)


def test_an_async_handle_restores_too(url):
    with Ledger(url) as ledger:
        bob_quoting_alice(ledger)
        ledger.erase(user="alice")

    async def render():
        async with AsyncLedger(url) as ledger:
            return await (await ledger.resume("s")).render("anthropic")

    assert "allergic" in str(asyncio.run(render()))


@pytest.mark.parametrize("summarizer", [None, references])
def test_the_guard_restores_before_it_sends_and_its_summarizer_does_better(ledger, summarizer):
    bob, model = bob_quoting_alice(ledger), Scripted()
    bob.append(user("And lunch?"))
    ledger.erase(user="alice")
    ask(ContextGuard(window=8000, summarizer=summarizer), bob, model)
    request = str(model.requests[0])
    assert ("Kept: REF-1" if summarizer else "allergic") in request and "nut-free" in request
    assert origins(ledger)[-1] == ("summarizer" if summarizer else "restored")
    assert replays(ledger)[0]["messages"] == model.requests[0]["messages"]


def test_a_message_erased_while_the_summarizer_reads_it_is_not_committed(ledger):
    bob, model = bob_quoting_alice(ledger), Scripted()
    bob.append(user("And lunch?"))
    ledger.erase(user="alice")

    def slow(request):
        ledger.erase(session_id="s", versions=[version_of(bob, "My locker is 4471")])
        return request.text

    ask(ContextGuard(window=8000, summarizer=slow), bob, model)
    assert "4471" not in str(bob.history()) + str(model.requests)
    assert "allergic" in str(model.requests)


@pytest.mark.parametrize("compaction", ["summarize", "handoff"])
@pytest.mark.parametrize("failure", [ConnectionError("down"), Summary("Kept: R", cut_off=True)])
def test_after_an_outage_the_stretch_is_summarised_again(ledger, compaction, failure):
    def summarizer(request):
        if not 4 <= len(model.requests) < 18:
            return references(request)
        if isinstance(failure, Exception):
            raise failure
        return failure

    session, model = ledger.create("s"), Scripted(*(f"Booked as REF-{n}." for n in range(22)))
    guard = ContextGuard(window=2000, summarizer=summarizer, compaction=compaction)
    for n in range(22):
        session.append(user(prose(200, n)))
        ask(guard, session, model)
    kept = [set(map(int, re.findall(r"REF-(\d+)", str(request)))) for request in model.requests]
    assert kept[17] != set(range(17))
    assert kept[21] == set(range(21))


def test_a_stretch_that_the_model_declines_does_not_stop_later_summaries(ledger):
    def summarizer(request):
        return "" if any("taboo" in message.text for message in request.messages) else "Fine."

    session, model = ledger.create("s", history=[user("taboo"), assistant("No.")]), Scripted()
    guard = ContextGuard(window=2000, summarizer=summarizer)
    for n in range(16):
        session.append(user(prose(200, n)))
        ask(guard, session, model)
    assert (origins(ledger)[0], origins(ledger)[-1]) == ("fallback", "summarizer")


def test_a_fork_keeps_its_own_words_when_its_parent_is_erased(ledger):
    parent = ledger.create("parent", history=[user("secret"), assistant("a")])
    parent.compact(keep_turns=0)
    idle, busy = parent.fork(), parent.fork()
    busy.append(user("my own"), assistant("b"))
    busy.compact(keep_turns=0)
    ledger.erase(session_id="parent")
    assert "my own" in sent(busy) and "secret" not in sent(busy)
    assert [message.text for message in idle.context()] == ["[erased]"]


def test_the_cli_restores_for_a_request_and_not_for_a_look(on_disk, cli):
    bob_quoting_alice(on_disk)
    on_disk.erase(user="alice")
    assert cli("status", "s").status == cli("show", "s").status == 0
    assert origins(on_disk) == [""]
    assert "allergic" in str(cli("show", "s", "--format", "anthropic").json)
