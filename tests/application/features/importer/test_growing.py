"""Importing a file again: after it has grown, and after the host has used the session."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.agent_files import ClaudeCode, assert_resumable, brief, said
from turnledger import Ledger, Message, StoreError
from turnledger.features.importer import arrangement, mirror
from turnledger_infrastructure.importers.agent_lines import LineFile

pytestmark = pytest.mark.every_store


def test_a_grown_file_adds_only_what_is_new(ledger, agent):
    agent.user("q")
    agent.call("A")
    assert agent.imported(ledger).status == "held"
    agent.result("A")
    agent.assistant("a")
    session = agent.imported(ledger)
    assert brief(session.history()) == ["q", "call:A", "result:A", "a"]
    assert (agent.report.new, agent.report.messages, session.status) == (True, 4, "active")
    assert (agent.imported(ledger).version, agent.report.new) == (session.version, False)
    assert ledger.verify().ok


def test_an_unchanged_file_is_not_parsed_even_after_it_grew_by_bookkeeping(
    store, agent, monkeypatch
):
    agent.turn(1)
    agent.imported(store)
    agent.add({"type": "mystery"})
    agent.imported(store).checkpoint(goal="ship")
    report = agent.report
    monkeypatch.delattr(LineFile, "__iter__")
    agent.imported(store)
    assert (agent.report, report.new) == (report, False)


def test_an_older_copy_undoes_nothing(store, agent):
    agent.turn(1)
    earlier = len(agent.lines)
    agent.turn(2)
    version = agent.imported(store).version
    assert agent.imported(store, upto=earlier).version == version


def test_a_response_that_gained_lines_counts_its_tokens_once(store, claude):
    claude.user("q")
    claude.call("A", "m", output=2)
    claude.result("A")
    claude.imported(store)
    claude.call("B", "m", output=9)
    claude.result("B")
    session = claude.imported(store)
    assert brief(session.context()) == ["q", "call:A", "call:B", "result:A", "result:B"]
    assert (store.info("s1").input_tokens, store.info("s1").output_tokens) == (93, 9)


def test_a_result_that_comes_after_unknown_is_a_correction(store, agent):
    agent.user("q")
    agent.call("A")
    agent.imported(store).resolve("A")
    agent.result("A")
    agent.assistant("a")
    session = agent.imported(store)
    assert [m.result.outcome for m in session.context() if m.result] == ["unknown", "late"]
    assert_resumable(store, session.id)


def test_what_the_host_wrote_stays_as_the_file_grows(store, claude):
    claude.turn(1)
    claude.turn(2)
    session = claude.imported(store)
    session.remember("Uses tabs")
    session.bridge()
    session.label({"team": "a"}, remove=["git_branch"])
    session.retitle("Mine")
    session.compact(lambda request: "ours", keep_turns=1)
    claude.add({"type": "ai-title", "aiTitle": "Theirs"})
    claude.turn(3)
    session = claude.imported(store)
    summary, *rest = session.context()
    assert (summary.text[:4], brief(rest)) == ("ours", ["q2", "a2", "q3", "a3"])
    assert (session.title, "git_branch" in session.labels) == ("Mine", False)
    session.pin(rest[0])
    claude.compact("theirs")
    claude.turn(4)
    assert brief(claude.imported(store).context()) == ["summary:theirs", "q2", "q4", "a4"]


def test_our_summary_gives_way_when_the_agent_rewinds_past_it(store, claude):
    first, _ = claude.turn(1), claude.turn(2)
    claude.imported(store).compact(keep_turns=0)
    claude.user("q3", after=first)
    assert brief(claude.imported(store).context()) == ["q1", "a1", "q3"]


def test_a_branch_that_the_agent_returns_to_comes_back_as_copies_that_erasure_reaches(
    store, claude
):
    first, second = claude.turn(1), claude.turn(2)
    original = claude.imported(store).context()[2]
    for name, tip in (("q3", first), ("q4", second), ("q5", first), ("q6", second)):
        claude.user(name, after=tip)
        session = claude.imported(store)
    assert brief(session.context()) == ["q1", "a1", "q2", "a2", "q6"]
    store.erase(session_id="s1", versions=[original.version])
    assert "q2" not in store.markdown("s1")


def test_what_the_host_retracted_stays_out(store, agent):
    agent.turn(1)
    agent.imported(store).retract([2, 3])
    agent.turn(2)
    assert brief(agent.imported(store).context()) == ["q2", "a2"]


@pytest.mark.parametrize("why", ["archived", "continued here at version 5"])
def test_a_session_that_has_gone_its_own_way_is_left_alone_with_a_warning(store, agent, why):
    agent.turn(1)
    session = agent.imported(store)
    session.archive() if why == "archived" else session.append(Message.user("mine"))
    assert (agent.imported(store).version, agent.report.warnings) == (session.version, [])
    agent.turn(2)
    assert (agent.imported(store).version, agent.report.new) == (session.version, False)
    assert f"the session was {why}, so nothing was added" in agent.report.warnings[0]


def test_an_id_that_something_else_has_is_not_taken_over(store, claude):
    store.create("s1").append(Message.user("mine"))
    claude.turn(1)
    claude.user("x", after=None, isSidechain=True)
    first = claude.imported(store)
    other = ClaudeCode(name="other.jsonl")
    other.user("unrelated", uuid="v1")
    ids = {"s1", first.id, other.imported(store).id}
    ids.add(store.for_user("bob").import_file(claude.path)[0].id)
    assert (len(ids), claude.imported(store).id) == (4, first.id)
    assert len(store.sessions(labels={"parent": first.id})) == 1


def test_an_erased_session_does_not_come_back(store, agent):
    agent.turn(1)
    store.erase(session_id=agent.imported(store).id)
    agent.turn(2)
    [report] = store.import_file(agent.write())
    assert ("was erased" in report.warnings[0], list(store.sessions())) == (True, [])


def test_erased_messages_come_back_neither_as_lines_nor_in_a_later_summary(store, codex):
    codex.turn("-secret")
    codex.event("thread_name_updated", thread_name="A secret")
    version = codex.imported(store).version
    codex.turn(2)
    codex.imported(store)
    store.erase(session_id="t1", versions=range(1, version + 1))
    codex.compact(said("user", "q-secret"), said("user", "q-secr…"), message="About a secret")
    codex.turn(3)
    session = codex.imported(store)
    assert b"secr" not in b"".join(store.export(session_id="t1"))
    assert brief(session.context())[-2:] == ["q3", "a3"]
    assert "excerpts stand in" in codex.report.warnings[0]


def test_an_import_that_was_cut_short_goes_on_where_it_stopped(store, claude, monkeypatch):
    for name in range(6):
        claude.turn(name)
    claude.compact("so far")
    commit = arrangement.Batches.commit

    def failing(self, **details):
        if len(self.versions) > 6:
            raise StoreError("The disk is full.")
        commit(self, **details)

    monkeypatch.setattr(mirror, "_BATCH_MESSAGES", 3)
    with monkeypatch.context() as patched, pytest.raises(StoreError):
        patched.setattr(arrangement.Batches, "commit", failing)
        claude.imported(store)
    assert len(store.session("s1").history()) == 6
    assert brief(claude.imported(store).history()) == brief(
        claude.imported(Ledger("memory://")).history()
    )


def test_imports_that_race_store_nothing_twice(ledger, claude, monkeypatch):
    monkeypatch.setattr(mirror, "_BATCH_MESSAGES", 4)
    for turns in (10, 20):
        for name in range(10):
            claude.turn(name)
        with ThreadPoolExecutor(3) as threads:
            reports = list(threads.map(ledger.import_file, [claude.write()] * 3))
        assert {report.id for [report] in reports} == {"s1"}
        assert len(ledger.session("s1").history()) == 2 * turns
