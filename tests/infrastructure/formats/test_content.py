"""Words, instructions and media, for a provider other than the one they came from."""

import pytest

from support.rendering import sent
from turnledger_domain.blocks import Media, Text, ToolCall, ToolResult
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats import FORMATS, parse, render

HI = Message.user("hi")
CALLING = Message.assistant(tool_calls=[ToolCall("a", "f"), ToolCall("b", "f")])
IMAGE = Media("image", "image/png", "QUJD")
PDF = Media("document", "application/pdf", "QUJD")
each_format = pytest.mark.parametrize("format", FORMATS)


@pytest.mark.parametrize("blank", ["", " \n"])
def test_blank_text_beside_a_call_is_dropped(blank):
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    response = {"role": "assistant", "content": [{"type": "text", "text": blank}, call]}
    history = [HI, *parse("anthropic", response), Message.tool_result("a", "1")]
    assert sent("anthropic", history)[1]["content"] == [call]


@each_format
@pytest.mark.parametrize("content", [(), (Text(""),), (Text(" \n"),)])
def test_a_message_left_empty_is_dropped(format, content):
    assert sent(format, [HI, Message("assistant", content), HI]) == sent(format, [HI, HI])


def test_a_chat_request_is_never_left_with_no_message():
    assert [message["role"] for message in sent("openai-chat", [Message.user("")])] == ["user"]


@each_format
def test_a_summary_context_and_the_prompt_are_one_user_message(format):
    said = ["[This summarises the earlier conversation.]\nSo far.", "Today.", "Well?"]
    messages = [Message("summary", (Text("So far."),)), Message.context("Today.")]
    blocks = [{"type": "text", "text": text} for text in said]
    assert sent(format, [*messages, Message.user("Well?")]) == [
        {"role": "user", "content": blocks if format == "anthropic" else "\n\n".join(said)}
    ]


def test_anthropic_starts_with_the_user_and_takes_no_trailing_space():
    assert sent("anthropic", [Message.assistant("Hello. ")]) == [
        {"role": "user", "content": "[The conversation begins.]"},
        {"role": "assistant", "content": "Hello."},
    ]


def test_only_leading_system_messages_become_anthropics_system():
    body = render("anthropic", [Message.system("a"), Message.system("b"), HI, Message.system("c")])
    assert [block["text"] for block in body["system"]] == ["a", "b"]
    assert body["messages"][1] == {"role": "user", "content": "[System message]\nc"}


@pytest.mark.parametrize(
    ("before", "after", "role"),
    [
        ([HI], [], "system"),
        ([HI], [Message.assistant("a")], "system"),
        ([HI], [HI], "user"),
        ([HI, Message.assistant("a")], [], "user"),
    ],
)
def test_anthropics_own_later_system_message_keeps_its_role_in_a_legal_place(before, after, role):
    system = parse("anthropic", {"role": "system", "content": "s"})
    assert sent("anthropic", [*before, *system, *after])[len(before)]["role"] == role


def test_the_last_four_cache_marks_are_kept():
    marked = [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}]
    request = {"system": marked, "messages": [{"role": "user", "content": marked * 5}]}
    body = render("anthropic", parse("anthropic", request))
    blocks = [*body["system"], *body["messages"][0]["content"]]
    assert ["cache_control" in block for block in blocks] == [False] * 2 + [True] * 4


@each_format
@pytest.mark.parametrize("target", FORMATS)
@pytest.mark.parametrize("media", [IMAGE, PDF, Media("image", url="https://example.com/a.png")])
def test_images_and_pdfs_pass_between_all_providers(format, target, media):
    there = parse(format, sent(format, [Message("user", (media,))]))
    (arrived,) = parse(target, sent(target, there))[0].content
    assert (arrived.media_type, arrived.data, arrived.url) == (
        media.media_type,
        media.data,
        media.url,
    )


@pytest.mark.parametrize(
    ("format", "media", "placeholder"),
    [
        ("anthropic", Media("audio", "audio/wav", "QUJD"), "[Audio omitted: audio/wav]"),
        ("openai-responses", Media("image", "image/tiff", "QUJD"), "[Image omitted: image/tiff]"),
        (
            "openai-chat",
            Media("document", url="https://a.pdf"),
            "[Document omitted: https://a.pdf]",
        ),
    ],
)
def test_media_that_a_provider_cannot_take_becomes_a_placeholder(format, media, placeholder):
    assert sent(format, [Message("user", (media,))])[0]["content"] == placeholder


def test_chat_gets_a_results_image_after_all_the_results():
    screenshot = Message("tool", (ToolResult("a", (IMAGE,)),))
    messages = sent("openai-chat", [CALLING, screenshot, Message.tool_result("b", "1")])
    assert [message["role"] for message in messages] == ["assistant", "tool", "tool", "user"]
    assert messages[3]["content"][1]["image_url"] == {"url": "data:image/png;base64,QUJD"}


def test_other_providers_get_only_the_readable_text_of_a_server_run_tool():
    page = {"title": "Weather", "url": "https://example.com", "encrypted_content": "e"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]},
    ]
    history = parse("anthropic", {"role": "assistant", "content": blocks})
    assert sent("openai-chat", history)[0]["content"] == "Weather\nhttps://example.com"


def test_a_summary_that_only_openai_can_read_goes_to_it_alone():
    item = {"type": "compaction", "encrypted_content": "e"}
    (parsed,) = parse("openai-responses", item)
    history = [Message("summary", parsed.content, origin=parsed.origin), HI]
    assert sent("openai-responses", history)[0] == item
    assert sent("anthropic", history) == sent("anthropic", [HI])
