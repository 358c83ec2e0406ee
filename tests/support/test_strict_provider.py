"""The strict provider is a test's judge, so it must be seen to refuse."""

import anthropic
import openai
import pytest

from support.provider_server import Call, ProviderServer, Said
from support.strict_provider import StrictProvider
from turnledger_domain.blocks import Media
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats import FORMATS, render
from turnledger_infrastructure.llm.faults import classify
from turnledger_infrastructure.llm.replies import read_reply

REFUSED = (anthropic.APIStatusError, openai.APIStatusError)
every_format = pytest.mark.parametrize("format", FORMATS)


def refusal(send, **request):
    with pytest.raises(REFUSED) as refused:
        send(**request)
    return classify(refused.value)


@every_format
def test_a_conversation_that_is_only_added_to_is_accepted(format):
    calling = Said("On it.", [Call("c1", "look", {"at": 1})])
    provider = StrictProvider(format, script=lambda _: calling, thinks=format != "openai-chat")
    messages = [Message.system("Be brief.")]
    for _ in range(3):
        request = render(format, messages := [*messages, Message.user("Go on.")])
        reply = read_reply(format, provider(**request, timeout=3))
        messages += [*reply.messages, Message.tool_result("c1", "done")]
    assert (provider.outcomes, provider.violations) == (["ok"] * 3, [])
    assert provider.requests[-1] == request
    assert reply.usage.input_tokens == provider.count(request)


@every_format
@pytest.mark.parametrize(
    ("words", "more"),
    [(200, {}), (60, {"max_tokens": 60}), (60, {"tools": [{"description": "word " * 60}]})],
)
def test_messages_output_and_tools_all_count_against_the_window(format, words, more):
    provider = StrictProvider(format, window=100)
    request = render(format, [Message.user("word " * words)])
    assert refusal(provider, **request, **more).kind == "overflow"


@every_format
def test_an_image_costs_tokens_by_the_piece_and_bytes_by_its_size(format):
    provider = StrictProvider(format, max_bytes=100_000)
    small, large = (
        render(format, [Message("user", (Media("image", "image/png", "QUJD" * size),))])
        for size in (1, 30_000)
    )
    assert provider.count(small) == provider.count(large) >= provider.image_tokens
    assert refusal(provider, **large).kind == "bytes"


def test_a_broken_rule_is_recorded_and_refused():
    provider = StrictProvider("openai-chat")
    stray = {"role": "tool", "tool_call_id": "c1", "content": "1"}
    assert refusal(provider, messages=[stray]).kind == "other"
    assert provider.violations == ["request 1: the end: result 'c1' answers no call"]


@pytest.mark.parametrize("edit", ["system", "tools", "message", "thinking"])
def test_thinking_is_refused_once_it_or_its_prefix_is_edited(edit):
    provider = StrictProvider("anthropic")
    messages = [{"role": "user", "content": "One."}]
    content = provider(messages=messages)["content"]
    messages += [{"role": "assistant", "content": content}, {"role": "user", "content": "Two."}]
    provider(messages=messages)
    if edit == "message":
        messages[0]["content"] = "Clipped."
    elif edit == "thinking":
        content[0]["thinking"] = "Other."
    more = {"system": {"system": "New."}, "tools": {"tools": [{"name": "f"}]}}.get(edit, {})
    assert refusal(provider, messages=messages, **more).kind == "reasoning"


@every_format
def test_it_can_stand_behind_the_real_sdk(format):
    provider = StrictProvider(format, window=100)
    params = {"model": "m"} | ({"max_tokens": 9} if format == "anthropic" else {})
    short, long = (render(format, [Message.user("word " * n)]) | params for n in (1, 200))
    with ProviderServer(provider.handle) as server:
        assert read_reply(format, server.create(format)(**short)).messages[0].text == "Noted."
        assert len(list(server.create(format)(**short, stream=True))) > 3
        assert refusal(server.create(format), **long).kind == "overflow"
        assert server.requests == provider.requests
