"""The guard against a real tokenizer, real streams and real refusals. Run `make test-live`."""

import json
from collections import Counter
from itertools import pairwise
from statistics import median

import anthropic
import httpx2
import openai
import pytest

from support.guarding import prose
from turnledger import AnthropicSummarizer, ContextGuard, Message, OpenAISummarizer

WINDOWS = 3
MOST_TURNS = 60
OUTPUT = 16


class Talk:
    """One conversation. `sent` has the bodies that the SDK put on the wire for its replies."""

    def __init__(self, ledger, endpoint, format, streamed):
        self.ledger, self.endpoint, self.format, self.streamed = ledger, endpoint, format, streamed
        self.session = ledger.create("live")
        self.session.append(Message.system("You read lists of words."))
        self.turns, self.sent, self.origins = 0, [], []
        hooks = {"request": [lambda request: self.sent.append(json.loads(request.content))]}
        self.watched, self.unwatched = self._client(hooks), self._client({})

    def _client(self, hooks):
        sdk, path = (anthropic.Anthropic, "") if self.is_anthropic else (openai.OpenAI, "/v1")
        http = httpx2.Client(event_hooks=hooks, timeout=600, trust_env=False)
        url, key = self.endpoint.url + path, self.endpoint.key
        return sdk(base_url=url, api_key=key, max_retries=0, http_client=http)

    @property
    def is_anthropic(self):
        return self.format == "anthropic"

    def guard(self, window):
        summarizer = AnthropicSummarizer if self.is_anthropic else OpenAISummarizer
        # The smallest models ramble on to any limit, and a summary that was cut off is not kept.
        stop = {"stop_sequences" if self.is_anthropic else "stop": [" "]}
        params = stop if self.endpoint.is_ours else {}
        return ContextGuard(
            window,
            summarizer=summarizer(self.unwatched, model=self.endpoint.model, **params),
            summary_tokens=self.endpoint.window // 25,
            keep_turns=1,
            after_compaction=lambda compaction: self.origins.append(compaction.origin),
        )

    def until(self, is_done, guard):
        while not is_done():
            assert self.turns < MOST_TURNS, "The server reports no usage, or never refuses."
            self.turn(guard)

    def turn(self, guard, words=None):
        self.turns += 1
        listed = prose(words or self.endpoint.window // 7, seed=self.turns)
        self.session.append(Message.user(f"List {self.turns}: {listed}. Which word came first?"))
        send = (
            self.watched.messages if self.is_anthropic else self.watched.chat.completions
        ).create
        params = {"format": self.format, "model": self.endpoint.model, "max_tokens": OUTPUT}
        params["system"] = "Answer in one short sentence."
        if not self.streamed:
            guard.call(self.session, send, **params)
        else:
            usage = {} if self.is_anthropic else {"stream_options": {"include_usage": True}}
            assert len(list(guard.stream(self.session, send, **params, **usage))) > 1
        assert not self.session.interrupted

    def attempts(self):
        return [call for call in self.ledger.calls("live") if call.number]

    def overflows(self):
        return [call for call in self.attempts() if call.failure]

    def length(self):
        """The server's own count of all that was said, less what each compaction's turn added."""
        totals = [0, *(call.usage.total for call in self.attempts() if call.usage)]
        return sum(max(after - before, 0) for before, after in pairwise(totals))

    def report(self):
        counted = [
            (c.tokens, c.usage.total - c.usage.output_tokens) for c in self.attempts() if c.usage
        ]
        first, *later = [(expected - actual) / actual for expected, actual in counted]
        window = self.endpoint.window
        return (
            f"\n{self.format}, {'streamed' if self.streamed else 'plain'}: {self.turns} turns, "
            f"{len(self.sent)} attempts, {len(self.overflows())} refused or cut off as too long, "
            f"compactions {dict(Counter(self.origins))}\n"
            f"  at least {self.length():,} tokens, {self.length() / window:.1f} windows of "
            f"{window:,}; the largest input taken was {max(n for _, n in counted):,}\n"
            f"  the guard's count against the server's: first {first:+.1%}, then "
            f"{min(later):+.1%} to {max(later):+.1%}, median error {median(map(abs, later)):.1%}"
        )


@pytest.fixture(params=["openai-chat", "anthropic"])
def format(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def talk(request, on_disk, endpoint, format):
    talk = Talk(on_disk, endpoint, format, request.param)
    with talk.watched, talk.unwatched:
        yield talk


def test_a_conversation_outlives_the_window_and_a_real_overflow_and_replays_exactly(talk, on_disk):
    window = talk.endpoint.window
    talk.until(lambda: talk.length() >= (WINDOWS - 1) * window, talk.guard(window))
    assert len(talk.origins) >= 2
    assert talk.overflows() == []

    too_high = talk.guard(window * 8)
    talk.until(talk.overflows, too_high)
    talk.turn(too_high)
    talk.until(lambda: talk.length() >= WINDOWS * window, too_high)
    print(talk.report())

    assert {call.failure.kind for call in talk.overflows()} == {"overflow"}
    assert set(talk.origins) == {"summarizer"}
    assert any(call.purpose == "summary" and call.usage for call in on_disk.calls("live"))
    assert [on_disk.request("live", call.number) for call in talk.attempts()] == talk.sent
    assert sum(message.role == "user" for message in talk.session.history()) == talk.turns
    assert on_disk.verify().ok


def test_a_shape_that_the_template_refuses_is_found_once_and_kept(talk, on_disk):
    if not talk.endpoint.is_ours:
        pytest.skip("Only the server that these tests start is known to be strict.")
    guard = talk.guard(talk.endpoint.window)
    for _ in range(2):
        talk.session.append(Message.user("Hello?"), Message.system("Be brief.", turn_only=True))
        talk.turn(guard, words=3)
    *refused, found, kept = talk.attempts()
    assert {call.failure.kind for call in refused} == {"shape"}
    assert (found.failure, kept.failure, len(refused) <= 2) == (None, None, True)
    assert [on_disk.request("live", call.number) for call in talk.attempts()] == talk.sent
