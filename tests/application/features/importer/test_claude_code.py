import pytest

from support.agent_files import ClaudeCode, assert_resumable, brief
from turnledger import InvalidTranscript, Usage


def test_a_session_keeps_its_id_directory_times_model_and_last_usage(store, claude):
    claude.user("q")
    claude.assistant({"type": "thinking", "thinking": "", "signature": "sig"}, "m", output=1)
    claude.assistant("a", "m", output=7)
    session = claude.imported(store)
    question, answer = session.context()
    assert (session.id, session.labels["cwd"], claude.report.warnings) == ("s1", "/app", [])
    assert (answer.model, answer.usage) == ("claude", Usage(3, 7, 90))
    assert (question.sent_at.second, answer.sent_at.second) == (0, 1)
    assert session.render("anthropic")["messages"][1]["content"][0]["signature"] == "sig"


def test_parallel_results_off_the_path_are_recovered(store, claude):
    claude.user("q")
    a, b = claude.call("A", "m"), claude.call("B", "m")
    first = claude.result("A", after=a)
    c = claude.call("C", "m", after=b)
    claude.result("C", after=c)
    claude.result("B", after=b)
    claude.assistant("done", after=first)
    session = claude.imported(store)
    assert brief(session.history()) == [
        *("q", "call:A", "call:B", "call:C", "result:A", "result:C", "result:B", "done")
    ]
    assert len(session.context()) == 6


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_progress_line_that_shares_a_parent_with_a_result_never_decides_the_path(
    store, claude, goes_on
):
    claude.user("q")
    call = claude.call("A")
    result = claude.result("A")
    if not goes_on:
        claude.assistant("done", after=result)
    claude.line("progress", call, data={"message": {"type": "user", "uuid": "nested"}})
    if goes_on:
        claude.assistant("done")
    assert brief(claude.imported(store).context()) == ["q", "call:A", "result:A", "done"]


def test_a_missing_parent_is_reported_and_the_history_is_not_shortened(store, claude):
    claude.turn(1)
    claude.user("q2", after={"uuid": "never-written"})
    assert brief(claude.imported(store).context()) == ["q1", "a1", "q2"]
    [warning] = claude.report.warnings
    assert warning.startswith("line 3: Its parent is not in the file. As a guess")


def test_a_parent_may_be_written_after_its_child(store, claude):
    first = claude.turn(1)
    claude.user("q2", after={"uuid": "u4"})
    claude.line("progress", first)
    assert brief(claude.imported(store).context()) == ["q1", "a1", "q2"]
    assert claude.report.warnings == []


def test_a_loop_of_parents_is_reported(store, claude):
    claude.user("q", after={"uuid": "u2"})
    claude.assistant("a")
    assert brief(claude.imported(store).context()) == ["q", "a"]
    assert "loop" in claude.report.warnings[0]


def test_a_rewound_branch_is_in_the_history_and_not_in_the_context(store, claude):
    claude.tip, _ = claude.turn(1), claude.turn(2)
    claude.turn(3)
    session = claude.imported(store)
    assert brief(session.context()) == ["q1", "a1", "q3", "a3"]
    assert brief(session.history()) == ["q1", "a1", "q2", "a2", "q3", "a3"]


@pytest.mark.parametrize("shape", ["whole", "no logical parent", "no boundary"])
def test_a_compaction_becomes_ours_and_keeps_the_history(store, claude, shape):
    claude.turn(1)
    if shape != "no boundary":
        boundary = claude.boundary()
    if shape == "no logical parent":
        boundary["logicalParentUuid"] = "gone"
    claude.user("so far", isCompactSummary=True)
    claude.turn(2)
    session = claude.imported(store)
    assert brief(session.context()) == ["summary:so far", "q2", "a2"]
    assert brief(session.history()) == ["q1", "a1", "summary:so far", "q2", "a2"]
    [entry] = [entry for entry in store.transcript("s1") if entry.replaced]
    assert (entry.note, entry.replaced, claude.report.warnings) == ("claude-code", (2, 3), [])


def test_a_boundary_whose_summary_is_lost_gets_excerpts(store, claude):
    claude.turn(1)
    claude.boundary()
    claude.turn(2)
    summary, *rest = claude.imported(store).context()
    assert (summary.role, "q1" in summary.text, brief(rest)) == ("summary", True, ["q2", "a2"])


@pytest.mark.parametrize("goes_on_from", ["the summary", "the kept tail"])
@pytest.mark.parametrize(
    "kept",
    [
        {"preservedSegment": {"headUuid": "u3", "tailUuid": "u4", "anchorUuid": "u6"}},
        {"preservedMessages": {"uuids": ["u3", "u4"], "anchorUuid": "u6"}},
    ],
)
def test_preserved_messages_follow_the_summary_and_are_stored_once(
    store, claude, kept, goes_on_from
):
    claude.turn(1)
    tail = claude.turn(2)
    claude.compact("so far", **kept)
    claude.tip = tail if goes_on_from == "the kept tail" else claude.tip
    claude.turn(3)
    session = claude.imported(store)
    assert brief(session.context()) == ["summary:so far", "q2", "a2", "q3", "a3"]
    assert len(session.history()) == 7


def test_lines_written_again_after_a_compaction_do_not_undo_it(store, claude):
    claude.turn(1)
    claude.turn(2)
    summary = claude.compact("so far")
    claude.add(claude.lines[2] | {"parentUuid": summary["uuid"]})
    claude.tip = claude.add(claude.lines[3])
    claude.turn(3)
    assert brief(claude.imported(store).context()) == ["summary:so far", "q2", "a2", "q3", "a3"]


def test_injected_text_stays_out_of_titles_and_search(store, claude):
    claude.user("Caveat about zebras", isMeta=True)
    claude.user("<command-name>/clear</command-name><command-args></command-args>")
    claude.user("<local-command-stdout>zebras</local-command-stdout>")
    claude.user("<ide_selection>zebras</ide_selection> Fix the parser")
    claude.assistant("No response requested.", model="<synthetic>")
    claude.user("[Request interrupted by user]")
    claude.queued("<task-notification>zebras</task-notification>", mode="task-notification")
    roles = [message.role for message in claude.imported(store).context()]
    assert roles == [*["context"] * 4, "user", "context", "context"]
    assert (store.info("s1").title, store.search("zebras")) == ("Fix the parser", [])


def test_queued_prompts_and_commands_with_arguments_are_the_users_words(store, claude):
    claude.user("<command-name>/review</command-name>\n<command-args>the parser</command-args>")
    a, b = claude.call("A", "m"), claude.call("B", "m")
    claude.result("A", after=a)
    claude.queued("and the lexer")
    claude.result("B", after=b)
    claude.assistant("done")
    claude.queued([{"type": "text", "text": "thanks"}])
    words = brief(claude.imported(store).context())
    assert (words[0], words[-3:]) == ("/review the parser", ["and the lexer", "done", "thanks"])
    assert_resumable(store, "s1")


def test_the_title_is_the_custom_one_then_the_generated_then_a_summary_of_this_file(store, claude):
    claude.add({"type": "summary", "summary": "Ours", "leafUuid": "u4"})
    claude.add({"type": "summary", "summary": "Another file's", "leafUuid": "elsewhere"})
    claude.turn(1)
    assert claude.imported(store).title == "Ours"
    claude.add({"type": "custom-title", "customTitle": "Chosen"})
    claude.add({"type": "ai-title", "aiTitle": "Generated"})
    assert claude.imported(store).title == "Chosen"


def test_sub_agents_become_children_wherever_they_are_written(store, claude):
    claude.user("q")
    call = claude.call("A")
    for name in "xy":
        claude.user(name, after=None, isSidechain=True)
        claude.assistant("found", isSidechain=True)
    claude.result("A", after=call)
    apart = ClaudeCode(name="s1/subagents/agent-z.jsonl", isSidechain=True, agentId="z")
    apart.turn("z")
    apart.write()
    main, *children = store.import_file(claude.write())
    assert brief(store.session(main.id).history()) == ["q", "call:A", "result:A"]
    assert [store.info(child.id).title for child in children] == ["x", "y", "qz"]
    assert {s.id for s in store.sessions(labels={"parent": "s1"})} == {c.id for c in children}


def test_the_command_lists_and_erases_a_sessions_sub_agents(cli, claude):
    claude.turn(1)
    claude.user("task", after=None, isSidechain=True, agentId="x")
    cli("import", claude.write(), "--user", "alice")
    assert "agent-x-s1" in cli("erase", "s1", "--dry-run").out
    assert "agent-x-s1" in cli("erase", "s1", "--yes").out
    assert cli("list", "--json").json == []


def test_a_resumed_session_does_not_take_the_id_of_the_lines_that_it_copied(store, claude):
    claude.turn(1)
    claude.imported(store)
    claude.common["sessionId"], claude.path = "s2", claude.path.with_name("renamed.jsonl")
    claude.turn(2)
    assert claude.imported(store).id == "s2"
    assert len(store.session("s1").history()) == 2


def test_redacted_images_and_malformed_blocks_are_kept_and_not_sent(store, claude):
    source = {"type": "base64", "media_type": "image/png", "data": "iVBOREDACTED"}
    claude.user([{"type": "image", "source": source}, {"type": "image"}, "look"])
    session = claude.imported(store)
    sent = session.render("anthropic")["messages"][0]["content"]
    assert [block["text"] for block in sent] == ["[Image omitted: image/png]", "look"]
    assert len(session.context()[0].content) == 3
    assert claude.report.warnings[0].startswith("line 1: Malformed content was kept")


def test_a_qwen_code_session_is_not_taken_for_one(store, claude):
    claude.line("user", message={"role": "user", "parts": [{"text": "hi"}]})
    with pytest.raises(InvalidTranscript, match="line 1: This is a Qwen Code session"):
        claude.imported(store)


def test_a_compaction_may_keep_what_an_earlier_one_kept(store, claude):
    claude.turn(1)
    claude.turn(2)
    claude.compact("first", preservedSegment={"headUuid": "u3", "tailUuid": "u4"})
    tail = claude.turn(3)
    claude.compact("second", preservedSegment={"headUuid": "u3", "tailUuid": tail["uuid"]})
    session = claude.imported(store)
    assert brief(session.context()) == ["summary:second", "q2", "a2", "q3", "a3"]
    assert (len(session.history()), claude.report.warnings) == (8, [])


def test_reminders_after_a_prompt_are_context_and_a_mention_of_one_is_not(store, claude):
    reminder = "<system-reminder>zebras</system-reminder>"
    claude.user(f"Fix it\n\n{reminder}\n{reminder}\n")
    claude.user("What is <system-reminder>this</system-reminder>")
    assert [m.role for m in claude.imported(store).context()] == ["user", "context", "user"]
    assert (store.info("s1").title, store.search("zebras")) == ("Fix it", [])
