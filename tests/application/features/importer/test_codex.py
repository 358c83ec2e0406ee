import json

import pytest

from support.agent_files import Codex, assert_resumable, brief, said
from turnledger import Message, Usage

SEALED = {"type": "compaction", "encrypted_content": "gAAAA"}


def test_items_go_back_to_openai_as_they_came_and_events_double_nothing(store, codex):
    codex.item(**said("developer", "Be careful."))
    codex.item(**said("user", "<environment_context>zebras</environment_context>"))
    codex.item(**said("user", "<image name=[Image #1]>", "</image>", "q"))
    codex.event("user_message", message="q")
    codex.reasoning()
    codex.item("custom_tool_call", call_id="A", name="apply_patch", input="*** Begin")
    codex.item("custom_tool_call_output", call_id="A", output="ok")
    codex.assistant("done")
    items = [line["payload"] for line in codex.lines if line["type"] == "response_item"]
    codex.item("ghost_snapshot", ghost_commit={})
    session = codex.imported(store)
    sent = session.render("openai-responses")["input"]
    assert [{"type": "message"} | item for item in sent] == items
    assert [message.role for message in session.context()[:3]] == ["context", "context", "user"]
    assert (store.info("t1").title, store.search("zebras")) == ("q", [])


def test_a_response_has_its_model_and_the_usage_of_its_own_request(store, codex):
    last = {"input_tokens": 100, "cached_input_tokens": 60, "output_tokens": 5}
    codex.event("token_count", info=None)
    codex.turn(1)
    for _ in range(2):
        codex.event("token_count", info={"last_token_usage": last, "total_token_usage": {}})
    codex.event("thread_name_updated", thread_name="Named")
    session = codex.imported(store)
    reply = session.context()[1]
    assert (reply.model, reply.usage, session.title) == ("gpt", Usage(40, 5, 60), "Named")


def test_a_prompt_is_stored_once_whether_its_item_comes_first_last_or_never(store, codex):
    codex.turn(1)
    codex.event("user_message", message="q2")
    codex.item(**said("user", "q2"))
    codex.assistant("a2")
    codex.event("user_message", message="q2")
    assert brief(codex.imported(store).history()) == ["q1", "a1", "q2", "a2", "q2"]


def test_an_output_follows_its_call_whatever_was_written_between(store, codex):
    codex.user("q")
    codex.call("A")
    codex.item(**said("user", "<subagent_notification>"))
    codex.call("B")
    codex.result("B")
    codex.result("A")
    assert brief(codex.imported(store).context())[1:3] == ["call:A", "result:A"]
    assert codex.report.warnings == []


def test_an_unknown_item_is_kept_and_not_sent(store, codex):
    codex.user("q")
    codex.item("hologram", depth=3)
    session = codex.imported(store)
    assert len(session.render("openai-responses")["input"]) == 1
    assert session.context()[1].content[0].value["unknown"]["depth"] == 3
    assert codex.report.warnings[0].startswith("line 5: The item is of an unknown type")


def test_a_rollback_counts_only_the_users_own_turns(store, codex):
    for name in (1, 2, 3):
        codex.turn(name)
    codex.item(**said("user", "<turn_aborted>"))
    codex.roll_back(2)
    session = codex.imported(store)
    assert (brief(session.context()), len(session.history())) == (["q1", "a1"], 7)


def test_a_rollback_of_the_turn_that_compacted_brings_back_what_was_summarised(store, codex):
    codex.turn(1)
    codex.user("q2")
    codex.compact(said("user", "q1"), said("user", "q2"), SEALED)
    codex.assistant("a2")
    codex.roll_back(1)
    assert brief(codex.imported(store).context()) == ["q1", "a1"]


def test_a_compaction_stores_nothing_that_it_kept_a_second_time(store, codex):
    codex.turn(1)
    codex.turn(2)
    kept = said("user", "q2"), said("assistant", "a2")
    codex.compact(said("developer", "new"), *kept, SEALED)
    codex.compact(*kept, SEALED)
    session = codex.imported(store)
    assert brief(session.context()) == ["q2", "a2", "summary:opaque"]
    assert brief(session.history())[4:] == ["context:new", "summary:opaque", "summary:opaque"]


def test_an_encrypted_summary_goes_to_openai_and_the_others_get_excerpts(store, codex):
    codex.turn("-first")
    codex.turn("-second")
    codex.compact(said("user", "q-second"), SEALED | {"metadata": {}})
    session = codex.imported(store)
    assert session.render("openai-responses")["input"][1:] == [SEALED]
    for format in ("anthropic", "openai-chat"):
        sent = json.dumps(session.render(format))
        assert all(words in sent for words in ("q-first", "a-first", "a-second"))
        assert "gAAAA" not in sent
    assert_resumable(store, "t1")


def test_a_later_compaction_of_ours_carries_an_encrypted_summarys_excerpts_on(store, codex):
    codex.turn("-first")
    codex.compact(SEALED)
    session = codex.imported(store)
    session.append(Message.user("more"), Message.assistant("yes"))
    session.compact(keep_turns=0)
    assert "q-first" in session.context()[0].text


@pytest.mark.parametrize("sealed", [[], [SEALED | {"encrypted_content": "REDACTED"}]])
def test_a_summary_that_was_stripped_is_replaced_by_excerpts(store, codex, sealed):
    codex.turn(1)
    codex.compact(said("user", "q1"), *sealed)
    assert "a1" in json.dumps(codex.imported(store).render("openai-responses"))


@pytest.mark.parametrize("has_history", [True, False])
def test_a_readable_summary_follows_the_users_earlier_words(store, codex, has_history):
    codex.turn(1)
    history = [said("user", "q1"), said("user", "so far")] if has_history else None
    codex.line("compacted", {"message": "so far", "replacement_history": history})
    codex.turn(2)
    assert brief(codex.imported(store).context()) == ["q1", "summary:so far", "q2", "a2"]


def test_a_fork_is_named_by_its_first_header_and_a_sub_agent_names_its_parent(store, codex):
    codex.turn(1)
    source = {"subagent": {"thread_spawn": {"parent_thread_id": "t1"}}}
    fork = Codex("t2", forked_from_id="t1", source=source)
    fork.lines += codex.lines
    session = fork.imported(store)
    assert (session.id, brief(session.context())) == ("t2", ["q1", "a1"])
    assert (session.labels["forked_from"], session.labels["parent"]) == ("t1", "t1")


def test_a_paginated_fork_gets_its_parents_lines_once_they_can_be_found(store):
    parent = Codex("t1", "archived_sessions/rollout-t1.jsonl")
    parent.turn(1)
    base = {"thread_id": "t1", "end_ordinal_exclusive": len(parent.lines)}
    parent.turn(2)
    for ordinal, line in enumerate(parent.lines):
        line["ordinal"] = ordinal
    fork = Codex("t2", "sessions/2026/03/01/rollout-t2.jsonl", history_base=base)
    fork.turn(3)
    assert brief(fork.imported(store).context()) == ["q3", "a3"]
    assert "parent's rollout (t1) was not found" in fork.report.warnings[0]
    parent.write()
    assert brief(fork.imported(store).context()) == ["q1", "a1", "q3", "a3"]
    assert fork.report.warnings == []


def test_the_earliest_rollouts_have_no_envelope(store, codex):
    header = {"id": "old", "timestamp": "2025-06-01", "instructions": "Be brief."}
    codex.lines = [header, {"record_type": "state"}, said("user", "q"), said("assistant", "a")]
    assert (brief(codex.imported(store).context()), codex.report.warnings) == (["q", "a"], [])
    assert store.events(session_id="old")[-1].data.instructions == "Be brief."


def test_a_prompt_with_no_item_is_not_taken_for_the_twin_of_a_later_one(store, codex):
    codex.event("user_message", message="yes")
    codex.user("yes please")
    codex.assistant("a")
    codex.event("user_message", message="again")
    codex.event("turn_aborted")
    codex.item(**said("user", "again"))
    assert brief(codex.imported(store).history()) == ["yes", "yes please", "a", "again", "again"]


def test_an_item_may_hold_more_lines_than_its_event(store, codex):
    codex.item(**said("user", "Attached:", "q"))
    codex.event("user_message", message="q")
    assert brief(codex.imported(store).history()) == ["Attached:", "q"]


@pytest.mark.parametrize("heading", ["Context from my IDE setup", "Files mentioned by the user"])
def test_what_an_ide_puts_before_a_prompt_stays_out_of_titles_and_search(store, codex, heading):
    preamble = f"# {heading}:\n\n## Open tabs:\nzebras\n\n## My request for Codex:\n"
    codex.user(f"{preamble}Fix the parser")
    assert brief(codex.imported(store).context()) == [f"context:{preamble}", "Fix the parser"]
    assert (store.info("t1").title, store.search("zebras")) == ("Fix the parser", [])


@pytest.mark.parametrize(
    "text", ["Warning: apply_patch was requested via shell.", '<hook_prompt hook_run_id="1">']
)
def test_a_notice_to_the_model_is_no_turn_of_the_users(store, codex, text):
    codex.turn(1)
    codex.turn(2)
    codex.item(**said("user", text))
    codex.roll_back(1)
    assert brief(codex.imported(store).context()) == ["q1", "a1"]


def test_reasoning_that_a_redactor_wrote_over_is_not_sent(store, codex):
    codex.user("q")
    codex.item("reasoning", summary=[], encrypted_content="gAAREDACTED")
    codex.assistant("a")
    sent = codex.imported(store).render("openai-responses")["input"]
    assert [item.get("role") for item in sent] == ["user", "assistant"]


@pytest.mark.parametrize("three", [3, 3.0, "3"])
def test_a_response_that_gained_items_counts_its_tokens_once(store, codex, three):
    codex.turn(1)
    codex.event("token_count", info={"last_token_usage": {"output_tokens": three}})
    codex.imported(store)
    codex.assistant("more")
    codex.event("token_count", info={"last_token_usage": {"output_tokens": 4}})
    assert [m.usage.output_tokens for m in codex.imported(store).history()[1:]] == [3, 4]
