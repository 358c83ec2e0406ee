"""Wordings that no phrase lists, model-labelled. Most are servers' own, with other numbers."""

import pytest

from turnledger_infrastructure.llm.faults import classify

OVERFLOWS = [
    "Prompt exceeds max length",
    "tokens in request more than max tokens allowed",
    "Input length 9001 exceeds the maximum allowed input length of 9000 tokens.",
    "Input validation error: `inputs` must have less than 9000 tokens. Given: 9001",
    "Input tokens length is 8000. Output tokens length is 2000. Range of total length should be "
    "less than or equal to 9000",
    "Prompt has 9001 tokens, but the configured context size is 9000 tokens",
    "Total tokens of image and text exceed max message tokens. Request id: 7",
    "Request body too large for this model. Max size: 9000 tokens.",
    "too many tokens: size limit exceeded by 12 tokens",
    "prompt_too_long",
    "输入过长",
    "Your prompt has 9001 tokens, which is over this deployment's 8192 token window.",
    "input is 5000 tokens; model supports up to 4096",
    "Sequence length 9000 > max_position_embeddings 8192",
]


@pytest.mark.parametrize("status", [400, 413, 422, 500])
@pytest.mark.parametrize("message", OVERFLOWS[1:9])
def test_an_overflow_in_tokens_is_one_under_any_status(status, message):
    assert classify({"status": status, "message": message}).kind == "overflow"


@pytest.mark.parametrize("message", OVERFLOWS)
def test_the_same_words_about_a_period_or_money_cost_no_history(message):
    def kind(more):
        return classify({"status": 400, "message": message + more}).kind

    assert kind("") == "overflow"
    assert kind(". Your daily allowance is used up.") == "rate_limit"
    assert kind(". Add credits to go on.") == "billing"


@pytest.mark.parametrize(
    "message",
    [
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "max_tokens: Input should be less than or equal to 8192",
        "Input validation error: `max_new_tokens` must be <= 1024. Given: 4096",
        "max_tokens (65536) exceeds the model's context length (32768)",
        "The requested max tokens exceeds the limit of deepseek-chat",
        "Range of max_tokens should be [1, 8192]",
        "Output length limit reached: prompt_tokens=20, completion_tokens=5",
    ],
)
def test_too_much_output_is_an_output_cap(message):
    assert classify({"status": 400, "message": message}).kind == "output_cap"


@pytest.mark.parametrize(
    "message",
    [
        "context deadline exceeded",
        "tools[0].description content length exceeds maximum allowed",
        "messages[3].tool_call_id is too long",
        "The input audio is too long",
        "Unknown tool get_balance. The prompt is fine. Too many stop sequences.",
    ],
)
def test_too_much_of_something_else_is_no_overflow(message):
    assert classify({"status": 400, "message": message}).kind == "other"


@pytest.mark.parametrize(
    ("message", "limit"),
    [
        (OVERFLOWS[2], 9000),
        ("Range of input length should be [1, 2048]", 2048),
        (OVERFLOWS[4], None),
    ],
)
def test_a_window_is_learned_only_where_it_is_plainly_stated(message, limit):
    assert classify({"message": message}).limit == limit


@pytest.mark.parametrize(
    "message",
    [
        "You have exceeded your input token allowance for this plan",
        "Prompt tokens limit exceeded: 9000 > 4000. To increase, upgrade to a paid account",
        "Total token usage exceeded for your subscription",
        "Token budget exceeded for this team: total tokens 100 > 50",
    ],
)
def test_what_an_account_may_use_is_no_overflow(message):
    assert classify({"status": 400, "message": message}).kind in ("billing", "rate_limit")
