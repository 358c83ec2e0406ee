"""Only a summary that its model chose to end has any text."""

import pytest

from support.provider_server import ProviderServer, Said
from turnledger import AnthropicSummarizer, Message, OpenAISummarizer
from turnledger_domain.summaries import SummaryRequest


@pytest.mark.parametrize(
    ("format", "kind"), [("anthropic", AnthropicSummarizer), ("openai-chat", OpenAISummarizer)]
)
def test_half_a_summary_has_no_text_whatever_stopped_it(format, kind):
    request = SummaryRequest("s", (Message.user("Migrate billing"),), None, 100)
    stops = [None, "server_timeout", "MAX_TOKENS", "compaction", "SAFETY", "a_new_reason"]
    with ProviderServer() as server:
        server.queue(*(Said("Goal: mig", stop=stop) for stop in stops))
        summarizer = kind(server.client(format), model="m")
        assert [str(summarizer(request)) for _ in stops] == ["Goal: mig", *[""] * 5]
