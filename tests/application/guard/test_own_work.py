"""A model gets back what it made, and what a server did by itself is honoured."""

import json

import pytest

from support.conversation import assistant, result, system, user
from support.guarding import chat, edits, image, replays
from support.provider_server import Call, Said, reply_body
from turnledger import ContextGuard, InvalidArgument, Message, ToolCall, Usage
from turnledger_infrastructure.formats import FORMATS

ANTHROPIC, CHAT, RESPONSES = FORMATS
SIGNED = "c1__thought__" + "c2ln+/" * 500
SEARCH = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"q": "tides"}}


@pytest.fixture
def ask(session, server):
    """Gives the request that was sent, as JSON."""

    def ask(format, answer="Fine.", guard=None, **params):
        server.queue(answer)
        params = {"model": "alias"} | ({"max_tokens": 50} if format == ANTHROPIC else {}) | params
        guard = guard or ContextGuard(200_000)
        guard.call(session, server.create(format), format=format, **params)
        return json.dumps(server.requests[-1])

    return ask


def saying(format, *blocks, **fields):
    return (
        reply_body(format, "") | {"content" if format == ANTHROPIC else "output": blocks} | fields
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("id", [SIGNED[:70], SIGNED], ids=["long", "over the limit"])
def test_a_call_id_goes_back_whole_to_its_maker_alone(memory, session, server, ask, format, id):
    session.append(user("Pay"))
    asked = []
    guard = ContextGuard(200_000, needs_approval=lambda call: asked.append(call.id) or True)
    ask(format, Said(calls=[Call(id, "pay")]), guard)
    [call] = session.open_calls
    assert (call.state, asked, len(call.id) <= 256) == ("waiting", [call.id], True)
    session.decide(id, approved=True)
    session.append(result(id))
    assert ask(format).count(id) == 2
    session.append(user("And?"))
    assert id not in ask(format, model="another")
    assert id in str(session.render(format)) and id not in str(session.render(format, model="b"))
    assert replays(memory) == server.requests


def test_long_ids_that_differ_only_at_the_end_are_two_calls(session):
    ids = [SIGNED + "a", SIGNED + "b"]
    session.append(user("Pay"), assistant(tool_calls=[ToolCall(id, "pay") for id in ids]))
    first, second = session.open_calls
    session.resolve(ids[1], result="Paid.")
    assert session.open_calls == [first]
    assert "c2ln" not in first.id + second.id


@pytest.mark.parametrize("format", [ANTHROPIC, RESPONSES])
def test_plain_reasoning_goes_back_to_its_maker_with_its_calls(session, ask, format):
    def thinking(said):
        body = reply_body(format, said)
        if format == RESPONSES:
            content = [{"type": "reasoning_text", "text": said.thinking}]
            body["output"][0] = {
                "type": "reasoning",
                "id": said.id,
                "summary": [],
                "content": content,
            }
        return body

    session.append(user("Tides?"))
    ask(format, thinking(Said(calls=[Call("c1", "tides")], thinking="Look it up", signature="")))
    session.resolve("c1", result="14:10")
    answer = thinking(Said("At 14:10.", thinking="Tell them", signature="", id="r2"))
    assert "Look it up" in ask(format, answer)
    session.append(user("Thanks"))
    assert "Tell them" not in ask(format)
    session.append(user("Bye"))
    assert "Look it up" not in ask(format, model="another")


def test_a_paused_server_tool_is_resumed_or_else_said_to_have_no_result(session, ask):
    session.append(user("Research"))
    ask(ANTHROPIC, saying(ANTHROPIC, SEARCH, stop_reason="pause_turn"))
    assert session.render(ANTHROPIC)["messages"][-1]["content"] == [SEARCH]
    session.append(user("Hello?"))
    request = ask(ANTHROPIC)
    assert "server_tool_use" not in request
    assert "web_search" in request and "No result was recorded" in request


def test_a_call_made_by_abandoned_server_code_no_longer_names_it(session, ask):
    call = {"type": "tool_use", "id": "c1", "name": "f", "input": {}, "caller": {"tool_id": "s1"}}
    session.append(user("Research"))
    ask(ANTHROPIC, saying(ANTHROPIC, SEARCH, call))
    session.resolve("c1")
    assert str(session.render(ANTHROPIC)).count("'s1'") == 2
    session.append(user("Hello?"))
    assert '"s1"' not in ask(ANTHROPIC)


@pytest.mark.parametrize("answered", [False, True])
def test_a_request_for_approval_is_sent_only_with_its_answer(session, ask, answered):
    session.append(user("Delete it"))
    ask(RESPONSES, saying(RESPONSES, {"type": "mcp_approval_request", "id": "mcpr_1"}))
    answer = {"type": "mcp_approval_response", "approval_request_id": "mcpr_1", "approve": False}
    session.append(*Message.parse(RESPONSES, [answer] * answered), user("Never mind"))
    assert ask(RESPONSES).count("mcpr_1") == 2 * answered


@pytest.mark.parametrize(
    ("format", "fields", "place"),
    [
        (ANTHROPIC, {"content": "Summary.", "signature": "s"}, 0),
        (ANTHROPIC, {"content": "Summary.", "encrypted_content": "e"}, 1),
        (RESPONSES, {"id": "cmp_1", "encrypted_content": "e"}, 1),
    ],
)
def test_a_servers_compaction_stands_for_what_came_before(
    memory, session, server, ask, format, fields, place
):
    session.append(system("Be kind."), *chat(20), user("Go on"))
    ask(format, saying(format, {"type": "compaction", **fields}))
    session.append(user("Next"))
    small = ContextGuard(1000)
    assert small.measure(session, format=format, model="alias").tokens < 100
    assert memory.context_sizes("s")[-1].tokens < 100
    request = ask(format, guard=small)
    assert ("Be kind." in request, "q19" in request, edits(memory)) == (True, False, [])
    assert "compaction" in str(
        json.loads(request)["input" if "id" in fields else "messages"][place]
    )
    assert "q19" in str(session.render(CHAT))
    assert replays(memory) == server.requests


COMPACTIONS = [
    (ANTHROPIC, {"type": "compaction", "content": "Ada said hello.", "signature": "s"}),
    (RESPONSES, {"type": "compaction", "id": "cmp_1", "encrypted_content": "Ada said hello."}),
]


@pytest.mark.parametrize(("format", "block"), COMPACTIONS)
@pytest.mark.parametrize("calls", [(), (Call("c1", "look"),)], ids=["reply", "tool loop"])
def test_a_pin_outlasts_a_servers_compaction(memory, session, server, ask, format, block, calls):
    session.append(user("Never touch prod. " * 100))
    session.pin(session.version)
    session.append(*chat(3), user("Go on"))
    key = "content" if format == ANTHROPIC else "output"
    ask(format, saying(format, block, *reply_body(format, Said("On it.", calls))[key]))
    session.append(result("c1") if calls else user("Next"))
    assert ContextGuard(9000).measure(session, format=format).tokens > 300
    request = ask(format)
    assert request.index("compaction") < request.rindex("c1" if calls else "On it.")
    assert request.rindex("c1" if calls else "On it.") < request.index("Never touch prod")
    assert "q2" not in request
    session.append(user("And?"))
    before = server.requests[-1]["messages" if format == ANTHROPIC else "input"]
    assert next(iter(session.render(format).values()))[: len(before)] == before
    assert replays(memory) == server.requests


@pytest.mark.parametrize(("format", "block"), COMPACTIONS)
@pytest.mark.parametrize("during_the_call", [False, True])
def test_a_servers_compaction_is_erased_with_what_it_summarised(
    memory, session, server, format, block, during_the_call
):
    session.append(user("I am Ada"))
    secret = [session.version]
    session.append(assistant("Hello."), user("Migrate billing"))

    def send(**_):
        if during_the_call:
            memory.erase(session_id="s", versions=secret)
        return saying(format, block)

    ContextGuard(9000).call(session, send, format=format, model="m")
    if not during_the_call:
        memory.erase(session_id="s", versions=secret)
    assert "Ada" not in str(session.history())
    assert "Migrate billing" in str(session.render(format))


@pytest.mark.parametrize("add", [lambda s, said: s.append(*said), lambda s, said: s.adopt(said)])
def test_a_servers_compaction_that_the_host_stores_is_erased_in_the_same_way(memory, session, add):
    secret = session.append(user("I am Ada")).version
    reply = saying(ANTHROPIC, {"type": "compaction", "content": "The user is Ada."})
    add(session, [assistant("Hello."), user("Migrate billing"), *Message.parse(ANTHROPIC, reply)])
    assert "is Ada" in str(session.render(ANTHROPIC))
    memory.erase(session_id="s", versions=[secret])
    assert "Ada" not in str(session.history())
    assert "Migrate billing" in str(session.render(ANTHROPIC))


def test_a_compaction_that_failed_hides_nothing(session, ask):
    session.append(user("My name is Ada"))
    ask(ANTHROPIC, saying(ANTHROPIC, {"type": "compaction", "content": None}))
    assert "Ada" in str(session.render(ANTHROPIC))


def test_our_summary_outlives_a_pinned_compaction_that_is_older(session, ask):
    session.append(user("Go on"))
    ask(ANTHROPIC, saying(ANTHROPIC, {"type": "compaction", "content": "Old.", "signature": "s"}))
    session.pin(session.version)
    session.append(*chat(3))
    session.compact(lambda _: "What came later.", keep_turns=1)
    assert "What came later." in str(session.render(ANTHROPIC))


def test_a_compactions_tokens_are_in_the_usage(memory, session, ask):
    counts = {"input_tokens": 900, "output_tokens": 9}
    passes = [{"type": "compaction", "input_tokens": 5000, "output_tokens": 70}]
    usage = counts | {"iterations": [*passes, counts | {"type": "message"}]}
    session.append(user("Go on"))
    ask(ANTHROPIC, saying(ANTHROPIC, {"type": "compaction", "content": "S."}, usage=usage))
    assert memory.calls("s")[0].usage == Usage(5900, 79)


@pytest.mark.parametrize(
    "given", [{"thread": {"type": "create"}}, {"extra_body": {"thread_id": "t"}}]
)
def test_a_conversation_that_the_server_keeps_is_refused(session, ask, given):
    session.append(user("Go on"))
    with pytest.raises(InvalidArgument, match="session supplies"):
        ask(ANTHROPIC, **given)


def screenshot(number):
    url = f"data:image/png;base64,{image(60_000, seed=number).data}"
    call = {"type": "computer_call", "call_id": f"c{number}", "action": {"type": "screenshot"}}
    shown = {"type": "computer_screenshot", "image_url": url}
    return call, {"type": "computer_call_output", "call_id": f"c{number}", "output": shown}


@pytest.mark.parametrize(
    "limits", [{"window": 3000, "compaction": "off"}, {"window": 99_000, "max_images": 3}]
)
def test_the_model_sees_each_screenshot_and_old_ones_give_way(memory, session, ask, limits):
    guard = ContextGuard(**limits)
    session.append(user("Click OK"))
    ask(RESPONSES, saying(RESPONSES, screenshot(0)[0], usage=None), guard)
    for number in range(6):
        output = screenshot(number)[1]
        session.append(*Message.parse(RESPONSES, output))
        request = ask(RESPONSES, saying(RESPONSES, screenshot(number + 1)[0], usage=None), guard)
        assert output["output"]["image_url"] in request
    assert screenshot(0)[1]["output"]["image_url"] not in request
    assert (request.count("data:image/png"), set(edits(memory))) == (6, {"clipped"})


@pytest.mark.parametrize(
    ("block", "is_media"),
    [
        (lambda data: {"type": "image_generation_call", "result": data}, True),
        (lambda data: {"type": "novel", "parts": [{"mimeType": "image/png", "data": data}]}, True),
        (lambda data: {"type": "novel", "picture": data}, True),
        (lambda data: {"type": "code_interpreter_call", "outputs": [{"logs": data}]}, False),
    ],
)
def test_base64_in_a_block_is_media_unless_the_model_reads_it_as_text(session, block, is_media):
    session.append(user("Draw"), *Message.parse(RESPONSES, [block(image(60_000).data)]))
    assert (ContextGuard(9000).measure(session, format=RESPONSES).tokens < 2000) == is_media
