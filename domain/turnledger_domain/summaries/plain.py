"""The summary that needs no model: excerpts, one to a line, which the next round reads back."""

import re
from collections import Counter
from collections.abc import Iterable

import msgspec

from turnledger_domain.messages import Message
from turnledger_domain.summaries.request import SummaryRequest, in_words
from turnledger_domain.tokens import estimate_tokens, fair_shares, longest_fit

FALLBACK_HEADING = "This summary was made without a model and holds only excerpts."

_SAID = "The user said: "
_EARLIER = "Earlier summary: "
_TOOLS = "Tools called: "
_REPLY = "Last reply: "
_GAP = re.compile(r"\((\d{1,12}) more left out\)")
_TALLY = re.compile(r"(?<= )(\S+) x(\d{1,12})(?:,|$)")
_SHORTEST_QUOTE = 30  # tokens; with fewer, it is better to quote fewer requests


class _Excerpts(msgspec.Struct):
    """Lines with their labels. Each is one line, so that no text can start a line of its own."""

    said: list[str] = []
    left_out: int = 0
    earlier: str = ""
    tools: Counter[str] = msgspec.field(default_factory=Counter)
    reply: str = ""

    def add(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self.tools.update("_".join(call.name.split()) for call in message.tool_calls)
            if message.role == "user" and (line := _line(_SAID, in_words(message))):
                self.said.append(line)
            elif message.role == "assistant":
                self.reply = _line(_REPLY, message.text) or self.reply


def plain_summary(request: SummaryRequest) -> str:
    """Quote the user's own words, then as room allows an earlier summary, tools and last reply."""
    excerpts = _read(request.previous_summary or "")
    excerpts.add(request.messages)
    budget = request.budget

    lines = _quotes(excerpts, budget)
    tools = ", ".join(f"{name} x{count}" for name, count in excerpts.tools.most_common())
    rest = [excerpts.earlier, _line(_TOOLS, tools), excerpts.reply]
    needs = [_cost(rest[0]), min(_cost(rest[1]), budget // 4), min(_cost(rest[2]), budget // 4)]
    shares = fair_shares(needs, budget - sum(map(_cost, lines)), [6, 1, 1])
    lines += map(_clip, rest, shares)

    text = "\n".join(filter(None, lines))
    if not text:  # Either there is nothing to quote, or no room for a label.
        text = next(filter(None, [*excerpts.said, *rest]), "Earlier messages held no text.")
    if estimate_tokens(text) > budget:
        text = text[: longest_fit(lambda n: estimate_tokens(text[:n]), budget, len(text)) or 1]
    return text


def without_requests(summary: str, requests: Iterable[str]) -> str:
    """The summary without its quotations of requests that will be given beside it."""
    quoted = {_line(_SAID, request) for request in requests} - {""}
    return "\n".join(line for line in summary.split("\n") if line not in quoted)


def _read(previous: str) -> _Excerpts:
    """One line that is not ours makes it all a model's text, whatever the other lines claim."""
    previous = previous.strip().removeprefix(FALLBACK_HEADING).strip()
    excerpts = _Excerpts()
    for line in filter(None, previous.splitlines()):
        if line.startswith(_SAID):
            excerpts.said.append(line)
        elif gap := _GAP.fullmatch(line):
            excerpts.left_out += int(gap[1])
        elif line.startswith(_EARLIER):
            excerpts.earlier = line
        elif line.startswith(_TOOLS):
            excerpts.tools.update({name: int(count) for name, count in _TALLY.findall(line)})
        elif line.startswith(_REPLY):
            excerpts.reply = line
        else:
            return _Excerpts(earlier=_line(_EARLIER, previous))
    return excerpts


def _quotes(excerpts: _Excerpts, room: int) -> list[str]:
    """The first request and as many of the latest as there is room for."""
    said, left_out = excerpts.said, excerpts.left_out
    costs = [_cost(line) for line in said]
    if sum(costs) + _cost(_gap(left_out)) <= room:
        return [*said[:1], _gap(left_out), *said[1:]]
    if not said:
        return []
    # The quotes are being cut anyway, and a model's summary may be all that still has the goal.
    room -= min(_cost(excerpts.earlier), room // 4)
    if room < 2 * _SHORTEST_QUOTE and len(said) > 1:
        return list(map(_clip, [said[0], said[-1]], fair_shares([costs[0], costs[-1]], room)))
    if left_out or len(said) > 2:
        room -= _cost(_gap(left_out + len(said)))

    start = max(len(said) - 1, 1)
    spare = room - sum(min(cost, room // 4) for cost in [costs[0], *costs[start:]])
    while start > 1 and (spare := spare - min(costs[start - 1], _SHORTEST_QUOTE)) >= 0:
        start -= 1
    kept, needs = [said[0], *said[start:]], [costs[0], *costs[start:]]
    weights = [2] * len(kept)
    weights[0] = weights[-1] = max(len(kept) - 2, 2)  # A quarter of the room each, at the least.
    first, *latest = map(_clip, kept, fair_shares(needs, room, weights))
    return [first, _gap(left_out + start - 1), *latest]


def _clip(line: str, tokens: int) -> str:
    """Keep both ends: the goal tends to come first, and the latest state last."""
    if _cost(line) <= tokens:
        return line
    label, _, text = line.partition(": ")

    def ends(kept: int) -> str:
        tail = kept // 3 if tokens >= _SHORTEST_QUOTE else 0
        return f"{label}: {text[: kept - tail]} … {text[len(text) - tail :]}".rstrip()

    kept = longest_fit(lambda n: _cost(ends(n)), tokens, len(text) - 1)
    return ends(kept) if kept else ""


def _line(label: str, text: str) -> str:
    words = text.split()
    return label + " ".join(words) if words else ""


def _gap(count: int) -> str:
    return f"({count} more left out)" if count else ""


def _cost(line: str) -> int:
    return estimate_tokens(f"\n{line}") if line else 0
