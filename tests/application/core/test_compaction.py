import base64
import random

import pytest

from support.conversation import (
    assistant,
    calls,
    context,
    result,
    roles,
    sql,
    system,
    texts,
    turns,
    user,
    valid_renderings,
)
from turnledger import (
    Conflict,
    EmptySummary,
    InvalidArgument,
    Media,
    Message,
)
from turnledger_domain.tokens import estimate_tokens


@pytest.fixture
def session(ledger):
    return ledger.create("s")


def brief(request):
    return "summary"


def test_compaction_keeps_system_messages_and_recent_turns_with_their_context(ledger, session):
    session.append(system("rules"), *turns(2), context("today"), *turns(1, start=2))
    session.compact(brief, keep_turns=1)
    assert texts(ledger.resume("s").context()) == ["rules", "summary", "today", "q2", "a2"]
    valid_renderings(session)


def test_a_system_message_sent_every_turn_is_kept_once_and_stays_in_front(session):
    for n in range(3):
        session.append(system("rules"), *turns(1, start=n))
    session.compact(brief, keep_turns=1)
    assert texts(session.context()) == ["rules", "summary", "q2", "a2"]
    assert "rules" in str(session.render("anthropic")["system"])


@pytest.mark.parametrize("keep_turns", [0, 1, 2])
def test_compaction_never_cuts_between_a_call_and_its_result(session, keep_turns):
    for n in range(3):
        session.append(user(f"q{n}"), calls("a"), result("a"), assistant("ok"))
    session.compact(keep_turns=keep_turns)
    assert roles(session.context()) == [
        "summary",
        *["user", "assistant", "tool", "assistant"] * keep_turns,
    ]
    valid_renderings(session)


def test_an_open_call_is_never_summarised_away(ledger, session):
    session.append(*turns(2), user("go"), calls("a"))
    key = session.start_call("a").key
    session.compact(keep_turns=0)
    session = ledger.session("s")
    assert [(call.key, call.state) for call in session.open_calls] == [(key, "started")]
    session.append(result("a"), assistant("ok"), *turns(1))
    session.compact(keep_turns=1)
    assert roles(session.context()) == ["summary", "user", "assistant"]
    valid_renderings(session)


def test_compaction_names_what_it_covers_and_deletes_nothing(ledger, session):
    session.append(*turns(50))
    before, asked = session.context(), []
    session.compact(lambda request: asked.extend(request.messages) or "summary", keep_turns=5)
    assert asked == before[:90]
    assert session.history()[:100] == before == ledger.replay("s", version=101).context()
    [event] = ledger.events(type="compacted")
    assert event.data.replaced == event.sources[0].versions == ((2, 91),)


def test_the_previous_summary_feeds_the_next(session):
    session.append(*turns(2))
    session.compact(lambda _: "first", keep_turns=1)
    assert session.compact(brief, keep_turns=1) is None
    session.append(*turns(1, start=2))
    session.compact(
        lambda request: f"{request.previous_summary}+{texts(request.messages)}", keep_turns=1
    )
    assert texts(session.context()) == ["first+['q1', 'a1']", "q2", "a2"]


@pytest.mark.parametrize(
    ("summarizer", "error"),
    [
        (lambda _: " \n", EmptySummary),
        (lambda _: None, EmptySummary),
        (lambda _: {"text": "x"}, InvalidArgument),
        (lambda _: 1 / 0, ZeroDivisionError),
    ],
)
def test_a_failed_or_empty_summary_changes_nothing(ledger, session, summarizer, error):
    session.append(*turns(3))
    with pytest.raises(error):
        session.compact(summarizer, keep_turns=1)
    assert ledger.resume("s").version == 7


@pytest.mark.every_store
def test_what_is_appended_or_pinned_while_the_summary_is_written_survives(ledger, session):
    session.append(*turns(2))

    def slow(request):
        other = ledger.resume("s")
        other.append(user("meanwhile"))
        other.pin(2)
        return "summary"

    session.compact(slow, keep_turns=1)
    assert texts(ledger.resume("s").context()) == ["summary", "q0", "q1", "a1", "meanwhile"]


def test_a_summary_of_a_context_that_was_edited_meanwhile_is_refused(ledger, session):
    session.append(*turns(2))
    with pytest.raises(Conflict):
        session.compact(lambda _: ledger.resume("s").retract([2]) and "summary", keep_turns=1)
    assert "summary" not in roles(ledger.resume("s").context())


def test_a_pin_keeps_its_exchange_or_its_context_until_it_is_lifted(ledger, session):
    session.append(
        context("why"), user("never delete"), calls("a"), result("a", "kept"), assistant("ok")
    )
    session.pin(3)
    session.pin(session.context()[3])
    for n in range(5):
        session.append(*turns(2, start=n))
        session.compact(brief, keep_turns=1)
        session = ledger.resume("s")
    assert texts(session.context())[:5] == ["summary", "why", "never delete", "", "kept"]
    valid_renderings(session)
    session.unpin(3)
    session.compact(brief, keep_turns=1)
    assert "never delete" not in texts(session.context())
    with pytest.raises(InvalidArgument, match="not a live message"):
        session.pin(3)


@pytest.mark.every_store
def test_metadata_and_held_context_survive_a_resume_point(ledger):
    session = ledger.create("s", user="alice", title="old", labels={"a": "1", "b": "2"})
    session.append(*turns(3))
    session.retitle("new")
    session.label({"c": "3"}, remove=["a"])
    session.inject("later")
    session.compact(keep_turns=1)
    resumed = ledger.resume("s")
    assert (resumed.user, resumed.title, resumed.labels) == ("alice", "new", {"b": "2", "c": "3"})
    assert resumed.injected == ["later"]


def test_thinking_made_before_a_compaction_is_no_longer_sent(ledger, session):
    def thought(signature):
        blocks = [
            {"type": "thinking", "thinking": "hm", "signature": signature},
            {"type": "text", "text": "ok"},
        ]
        return Message.parse("anthropic", {"role": "assistant", "content": blocks})

    session.append(*turns(1), user("q"), *thought("old-signature"))
    session.compact(keep_turns=1)
    session.append(user("q"), *thought("new-signature"))
    sent = str(ledger.resume("s").render("anthropic"))
    assert "new-signature" in sent
    assert "old-signature" not in sent
    assert "old-signature" in str(ledger.replay("s", version=5).render("anthropic"))


def test_an_image_is_stored_once_through_100_compactions_and_a_fork(on_disk, path):
    data = base64.b64encode(random.Random(1).randbytes(300_000)).decode()
    session = on_disk.create("s")
    session.append(Message("user", (Media("image", "image/png", data),)), assistant("seen"))
    session.pin(2)
    for n in range(100):
        session.append(*turns(1, start=n))
        assert session.compact(brief, keep_turns=1)
    assert session.fork().context()[1].content[0].data == data
    on_disk.rebuild()
    [(stored,)] = sql(path, "SELECT sum(length(header) + length(body)) FROM turnledger_events")
    assert stored < 1.5 * len(data)
    on_disk.close()
    assert sum(file.read_bytes().count(data[:100].encode()) for file in path.parent.iterdir()) == 1


def test_resume_reads_what_is_live_and_not_the_history(on_disk, path):
    session = on_disk.create("s")
    session.append(system("rules"), *turns(500))
    session.compact(keep_turns=2)
    sql(path, "DELETE FROM turnledger_events WHERE version BETWEEN 3 AND 998")
    assert on_disk.resume("s").context() == session.context()
    assert on_disk.verify().problems[0].version == 3


def test_the_plain_summary_stays_in_budget_and_keeps_the_first_request(session):
    session.append(
        user("The goal is to migrate billing."), calls("a"), result("a"), assistant("ok")
    )
    for n in range(20):
        for m in range(40):
            session.append(user(f"request {n}.{m} " + "word " * 200), assistant("fine"))
        session.compact(keep_turns=1, budget=500)
        assert estimate_tokens(session.context()[0].text) <= 500
    assert "The goal is to migrate billing." in session.context()[0].text
    assert "request 19.38" in session.context()[0].text
