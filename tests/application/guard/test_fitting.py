"""What the guard does before a call: budgeting, clipping and compacting."""

import json
from unittest.mock import Mock

import pytest

from support.conversation import (
    FORMATS,
    assistant,
    calls,
    context,
    result,
    roles,
    system,
    texts,
    user,
    valid_renderings,
)
from support.guarding import Refusal, Scripted, ask, chat, edits, image, prose, screenshot
from support.provider_server import Call, Said
from support.strict_provider import StrictProvider
from turnledger import (
    Conflict,
    ContextGuard,
    ContextOverflow,
    InvalidArgument,
    Message,
    OpenAISummarizer,
    Summary,
    Text,
    ToolCall,
    Usage,
    estimate_tokens,
)


def words(text):
    return len(text.split())


def origins(ledger):
    return [event.data.origin for event in ledger.events(session_id="s", type="compacted")]


def failing(request):
    raise TimeoutError


@pytest.mark.parametrize(
    ("turns", "output", "tools", "compacts"),
    [(36, 100, 0, False), (38, 100, 0, True), (30, 2000, 0, True), (30, 100, 2000, True)],
)
def test_messages_tools_and_output_count_towards_80_percent(
    memory, session, turns, output, tools, compacts
):
    session.append(*chat(turns), user("Go on"))  # Each turn counts 210.
    params = {"tools": [{"description": prose(tools)}]} if tools else {}
    ask(ContextGuard(10_000, count_tokens=words), session, Scripted(), output, **params)
    assert edits(memory) == ["compacted"] * compacts


def test_threshold_turns_kept_and_off_are_settings(memory):
    def live_after(**settings):
        session = memory.create(history=[*chat(30), user("Go on")])
        ask(ContextGuard(10_000, count_tokens=words, **settings), session, Scripted())
        return roles(session.context()).count("user")

    assert live_after() == 31
    assert live_after(threshold=0.5) == 4
    assert live_after(threshold=0.5, keep_turns=7) == 7
    assert live_after(threshold=0.5, compaction="off") == 31


def test_with_compaction_off_an_overflow_says_so(memory, session):
    session.append(*chat(60), user("Go on"))
    with pytest.raises(ContextOverflow, match="Compaction is off"):
        ask(ContextGuard(8000, compaction="off"), session, Scripted())
    assert edits(memory) == []


def test_the_estimate_corrects_itself_and_any_process_inherits_the_correction(memory, session):
    provider = StrictProvider("openai-chat", 100_000)
    careless = {"window": 100_000, "count_tokens": lambda text: len(text) // 4}
    for _ in range(5):
        session.append(user("1,2;3." * 200))
        ask(ContextGuard(**careless), session, provider)
        session = memory.resume("s")
    errors = [abs(call.tokens / call.usage.input_tokens - 1) for call in memory.calls("s")]
    assert errors[0] > 0.5
    assert max(errors[3:]) < 0.05


def test_usage_that_cannot_be_true_does_not_switch_compaction_off(session):
    guard, send = ContextGuard(3000), Scripted()  # It always reports ten tokens.
    for turn in range(40):
        session.append(user(prose(200, turn)))
        ask(guard, session, send)
    assert max(estimate_tokens(str(request)) for request in send.requests) < 3000


@pytest.mark.parametrize("format", FORMATS)
def test_a_result_larger_than_the_window_is_clipped_once_and_kept_whole(ledger, format):
    session, whole = ledger.create("s"), f"START {prose(50_000)} END"
    session.append(user("Look"), calls("c1"), result("c1", whole))
    guard, provider = ContextGuard(8000, fetch_tool="fetch"), StrictProvider(format)
    ask(guard, session, provider)
    clip = session.context()[2]
    assert clip.clipped and clip.text.startswith("START") and "END" in clip.text
    assert 'call fetch with session_id="s", version=4' in clip.text
    assert session.message(4).text == session.history()[2].text == whole

    session = ledger.resume("s")
    session.append(user("Thanks"))
    ask(guard, session, provider)
    first, second = (request.get("messages") or request["input"] for request in provider.requests)
    assert (second[: len(first)], edits(ledger)) == (first, ["clipped"])
    assert ledger.replay("s", version=4).context()[2].text == whole


@pytest.mark.every_store
def test_a_clip_outlasts_compaction_and_forks_and_goes_with_an_erasure(ledger):
    session = ledger.create("s", history=[*chat(2), user("Look"), calls("c1")])
    version = session.append(result("c1", "SECRET " + prose(50_000))).version
    ask(ContextGuard(8000), session, Scripted())
    clip = session.context()[-2]
    session.compact(keep_turns=1)
    assert clip in ledger.resume("s").context() and clip in session.fork("f").context()
    ledger.erase(session_id="s", versions=[version])
    assert "SECRET" not in str([list(ledger.events()), ledger.resume("f").context()])
    assert ledger.verify().ok


def test_parallel_results_share_the_room_and_small_ones_stay_whole(memory, session):
    ids = [f"c{n}" for n in range(10)]
    results = [result(id, prose(1500 if n else 30, n)) for n, id in enumerate(ids)]
    session.append(*chat(3), user("Look"), calls(*ids), *results)
    provider = StrictProvider("anthropic")
    ask(ContextGuard(8000), session, provider)
    assert (provider.outcomes, set(edits(memory))) == (["ok"], {"clipped"})
    assert [m.clipped for m in session.context() if m.result] == [False] + [True] * 9


def test_a_pinned_result_is_never_clipped(session):
    session.append(user("Look"), calls("c1"), result("c1", prose(9000)))
    session.pin(4)
    with pytest.raises(ContextOverflow, match="the pinned tool message at version 4"):
        ask(ContextGuard(8000), session, Scripted())


def test_bytes_are_budgeted_when_tokens_look_fine(session):
    session.append(Message("user", (Text("Photo"), image(120_000))))
    for n in range(40):
        session.append(calls(f"c{n}"), screenshot(f"c{n}", size=15_000, seed=n))
    send = Scripted()
    ask(ContextGuard(1_000_000, max_bytes=400_000, max_image_bytes=100_000), session, send)
    assert send.sizes[0] < 400_000
    clipped = [m.clipped for m in session.context() if m.role != "assistant"]
    assert clipped == sorted(clipped, reverse=True) and clipped[0] and not clipped[-1]
    assert "fetch version 2 of session s" in session.context()[0].text


def test_too_many_images_are_halved_so_that_the_clips_stay_put(memory, session):
    guard = ContextGuard(1_000_000, max_images=10)
    session.append(user("Browse"))
    counts, send = [], Scripted(*(Said(calls=[Call(f"c{n}", "look")]) for n in range(15)))
    for n in range(14):
        ask(guard, session, send)
        session.append(screenshot(f"c{n}", seed=n))
        counts.append(json.dumps(send.requests[-1]).count("image/png"))
    assert counts == [*range(11), 5, 6, 7]


@pytest.mark.parametrize("format", FORMATS)
def test_a_giant_turn_is_cut_between_exchanges_and_keeps_its_request(memory, session, format):
    opening = [system("Today only.", turn_only=True), context("Repo: shop"), user("Fix it all")]
    session.append(system("Be careful."), *opening)
    numbers = iter(range(1000))

    def script(_):
        return Said(calls=[Call(f"c{next(numbers)}", "read"), Call(f"c{next(numbers)}", "read")])

    guard, provider = ContextGuard(4000), StrictProvider(format, 4000, script)
    for step in range(40):
        ask(guard, session, provider)
        session.append(*(result(call.id, prose(150, step)) for call in session.open_calls))
    assert set(provider.outcomes) == {"ok"} and edits(memory).count("compacted") > 2
    live = session.context()
    assert roles(live)[:6] == ["system", "summary", "system", "context", "user", "assistant"]
    assert texts(live)[2:5] == texts(opening)
    valid_renderings(session)


def test_a_giant_argument_is_summarised_when_nothing_else_will_do(session):
    write = ToolCall("c1", "write", json.dumps({"text": prose(20_000)}))
    session.append(user("Write it"), assistant(tool_calls=[write]), result("c1"))
    provider = StrictProvider("anthropic")
    ask(ContextGuard(8000), session, provider)
    assert provider.outcomes == ["ok"]
    assert roles(session.context()) == ["summary", "user", "assistant"]


def test_system_messages_are_kept_once_and_turn_only_ones_go_with_their_turn(session):
    for n in range(8):
        session.append(system("Be brief."), system(f"Clock {n}", turn_only=True), *chat(1, start=n))
    session.compact(keep_turns=1)
    assert [m.text for m in session.context() if m.role == "system"] == ["Be brief.", "Clock 7"]


def test_an_open_call_is_never_summarised_away_and_its_result_finds_it(session):
    session.append(*chat(3), user("Look"), calls("c1"))
    session.compact(keep_turns=0)
    session.append(result("c1"), assistant("Seen."), *chat(1))
    session.compact(keep_turns=2)
    assert roles(session.context())[:4] == ["summary", "user", "assistant", "tool"]
    valid_renderings(session)


def test_thinking_in_the_kept_turns_is_not_sent_after_a_compaction(memory, session):
    guard, provider = ContextGuard(3000), StrictProvider("anthropic", 3000)
    for turn in range(30):
        session.append(user(prose(150, turn)))
        ask(guard, session, provider)
    assert set(provider.outcomes) == {"ok"} and edits(memory)
    assert sum("thinking" in str(request) for request in provider.requests) > 20


def test_history_too_large_for_the_summarizer_goes_in_pieces_and_each_feeds_the_next(
    memory, session, server
):
    summaries = StrictProvider("openai-chat", 2000, lambda _: f"Part {len(server.requests)}.")
    server.handler = summaries.handle
    summarizer = OpenAISummarizer(server.client("openai-chat"), model="small", window=2000)
    session.append(*chat(60), user("Go on"))
    ask(ContextGuard(8000, summarizer=summarizer), session, Scripted())
    prompts = [request["messages"][1]["content"] for request in server.requests]
    assert len(prompts) > 5 and set(summaries.outcomes) == {"ok"}
    assert all(f"summary: Part {n}." in prompts[n] for n in range(1, len(prompts)))
    assert all(f"q{n} " in "".join(prompts) for n in range(57))
    assert session.context()[0].text == f"Part {len(prompts)}."
    billed = [call for call in memory.calls("s") if call.purpose == "summary"]
    assert [(call.number, call.model) for call in billed] == [(None, "small")] * len(prompts)


def test_a_piece_that_overflows_the_summarizer_is_halved(session):
    seen = []

    def summarizer(request):
        if words(request.text) > 1000:
            raise Refusal("prompt is too long")
        seen.extend(request.messages)
        return "So far."

    session.append(*chat(30))
    session.compact(summarizer, keep_turns=0)
    assert texts(seen) == texts(chat(30))


@pytest.mark.parametrize("summarizer", [failing, lambda _: " \n", lambda _: None])
def test_a_failed_summary_changes_nothing_until_the_request_cannot_fit(memory, session, summarizer):
    guard = ContextGuard(10_000, summarizer=summarizer, count_tokens=words)
    session.append(*chat(40), user("Go on"))
    before = session.context()
    ask(guard, session, Scripted())
    assert session.context()[:-1] == before

    session.append(*chat(10, start=40), user("Go on"))
    ask(guard, session, Scripted())
    assert origins(memory) == ["fallback"]
    assert "without a model" in session.context()[0].text and "q0 " in session.context()[0].text


def test_an_empty_summary_is_still_billed(memory, session):
    session.append(*chat(40), user("Go on"))
    empty = Summary("", usage=Usage(900, 0))
    ask(ContextGuard(10_000, summarizer=lambda _: empty, count_tokens=words), session, Scripted())
    assert [call.usage for call in memory.calls("s")] == [Usage(900, 0), Usage(10, 5)]


def test_a_summary_longer_than_what_it_replaces_is_cut_down(session):
    session.append(*chat(60), user("Go on"))
    provider = StrictProvider("anthropic")
    ask(ContextGuard(8000, summarizer=lambda request: request.text * 2), session, provider)
    assert provider.outcomes == ["ok"]


def test_an_async_summarizer_in_a_sync_call_is_an_error_and_not_a_fallback(session):
    async def summarizer(request):
        return "Never awaited."

    session.append(*chat(60), user("Go on"))
    with pytest.raises(InvalidArgument, match="summarizer is async"):
        ask(ContextGuard(8000, summarizer=summarizer), session, Scripted())


def test_instructions_above_the_threshold_cause_no_compaction_loop(memory, session):
    session.append(system(prose(8200)))
    guard = ContextGuard(10_000, count_tokens=words)
    for turn in range(30):
        session.append(user(prose(20, turn)))
        ask(guard, session, Scripted(Said("Yes.", usage=None)))
    assert len(edits(memory)) <= 1


def test_a_failing_summarizer_is_asked_again_only_after_the_gap(session):
    asked = []
    guard = ContextGuard(10_000, summarizer=asked.append, count_tokens=words, min_gap=3)
    session.append(*chat(39))
    for _ in range(7):
        session.append(user("Go on"))
        ask(guard, session, Scripted())
    assert len(asked) == 3


def test_messages_appended_while_the_summary_is_written_survive_and_are_sent(memory, session):
    def summarizer(request):
        memory.resume("s").append(user("One more thing"))
        return "Earlier."

    session.append(*chat(20), user("Go on"))
    send = Scripted()
    ask(ContextGuard(8000, summarizer=summarizer, threshold=0.4), session, send)
    assert texts(session.context())[-3:] == ["Go on", "One more thing", "Done."]
    assert "One more thing" in str(send.requests)


def test_a_turn_that_another_writer_answers_meanwhile_is_not_answered_twice(memory, session):
    def summarizer(request):
        memory.resume("s").append(assistant("Theirs"))
        return "Earlier."

    session.append(*chat(60), user("Go on"))
    send = Scripted()
    with pytest.raises(Conflict, match="Another writer replied"):
        ask(ContextGuard(8000, summarizer=summarizer), session, send)
    assert (send.requests, memory.resume("s").context()[-1].text) == ([], "Theirs")


def test_hooks_run_around_a_compaction_and_may_pin_or_call_the_guard(memory, session):
    seen = []

    def before(compaction):
        seen.append(compaction)
        compaction.session.pin(compaction.request.messages[0])
        ask(guard, compaction.session, Scripted("Notes saved."))
        compaction.session.append(user("Now go on"))

    hooks = {"before_compaction": before, "after_compaction": seen.append}
    guard = ContextGuard(10_000, summarizer=lambda _: "Earlier.", count_tokens=words, **hooks)
    session.append(*chat(40), user("Go on"))
    ask(guard, session, Scripted())
    assert [(c.summary, c.origin) for c in seen] == [(None, None), ("Earlier.", "summarizer")]
    assert seen[0].tokens > 8000 > seen[1].tokens
    assert (session.context()[1].text[:3], edits(memory)) == ("q0 ", ["compacted"])


def test_a_summarizer_that_has_every_attribute_is_still_asked(memory, session):
    session.append(*chat(60), user("Go on"))
    ask(ContextGuard(8000, summarizer=Mock(return_value="Earlier.")), session, Scripted())
    assert origins(memory) == ["summarizer"]


def test_a_giant_turn_keeps_an_instruction_that_follows_its_request(memory, session):
    session.append(user("Fix it all"), system("Ask first.", turn_only=True))
    for n in range(40):
        session.append(calls(f"c{n}"), result(f"c{n}", prose(150, n)))
    ask(ContextGuard(4000), session, Scripted())
    assert texts(session.context())[1:3] == ["Fix it all", "Ask first."]


def test_a_summarizer_that_thinks_stays_within_the_guards_window(memory, session, server):
    summaries = StrictProvider("openai-chat", 8000)
    server.handler = summaries.handle
    summarizer = OpenAISummarizer(server.client("openai-chat"), model="m", reasoning_effort="low")
    session.append(*chat(40), user("Go on"))
    ask(ContextGuard(8000, summarizer=summarizer), session, Scripted())
    assert (set(summaries.outcomes), origins(memory)) == ({"ok"}, ["summarizer"])
