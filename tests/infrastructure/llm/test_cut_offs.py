import pytest

from support.guarding import chat
from support.provider_server import ProviderServer
from turnledger import AnthropicSummarizer, EmptySummary, OpenAISummarizer, SummaryRequest


def anthropic_reply(text, whole):
    thought = {"type": "thinking", "thinking": "", "signature": "s"}
    content, ending = (
        [thought, {"type": "text", "text": text}],
        "end_turn" if whole else "max_tokens",
    )
    return {"type": "message", "role": "assistant", "content": content, "stop_reason": ending}


def openai_reply(text, whole):
    message = {"role": "assistant", "content": text}
    return {"choices": [{"message": message, "finish_reason": "stop" if whole else "length"}]}


@pytest.fixture(params=["anthropic", "openai-chat"])
def scripted(request):
    kind, reply = {
        "anthropic": (AnthropicSummarizer, anthropic_reply),
        "openai-chat": (OpenAISummarizer, openai_reply),
    }[request.param]
    with ProviderServer() as server:

        def summarizer(*answers):
            server.queue(*(reply(text, text.endswith(".")) for text in answers))
            return kind(server.client(request.param), model="m"), server.requests

        yield summarizer


def test_a_summary_that_is_cut_off_is_asked_for_again_with_more_room(ledger, scripted):
    session = ledger.create(history=chat(3, words=5))
    summarizer, requests = scripted("Goal: the user wants to", "Goal: a refund.")
    session.compact(summarizer, keep_turns=1)
    assert session.context()[0].text == "Goal: a refund."
    assert requests[1]["max_tokens"] >= 2 * requests[0]["max_tokens"]


def test_one_that_is_always_cut_off_changes_nothing(ledger, scripted):
    session = ledger.create(history=chat(3, words=5))
    before = session.context()
    with pytest.raises(EmptySummary, match="cut off"):
        session.compact(scripted("Goal", "Goal", "Goal")[0], keep_turns=1)
    assert session.context() == before


def test_half_a_summary_has_no_text_for_a_wrapper_to_pass_on(scripted):
    assert scripted("Goal")[0](SummaryRequest("s", tuple(chat(1)), None, 100)) == ""
