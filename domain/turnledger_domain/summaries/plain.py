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

# Chinese and Japanese leave no spaces, and two characters make about a word.
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\W\d_\u3040-\u9fff]+")
_FILLER = re.compile(
    r"a|again|ahead|all|along|alright|an|and|any|are|awesome|by|can|carry|continue|cool|could|do"
    r"|doing|done|else|excellent|far|fine|finish|for|from|go|going|good|got|great|hello|hey|hi|i"
    r"|is|it|job|just|keep|left|let|ll|looks|m|me|more|move|much|next|nice|now|of|off|ok|okay|on"
    r"|one|part|perfect|please|proceed|re|rest|resume|right|s|so|sounds|step|still|sure|thank"
    r"|thanks|that|the|then|there|this|to|up|us|very|we|well|what|where|with|work|working|yeah"
    r"|yep|yes|you"
)
_RULE = re.compile(
    r"\b(?:never|always|must|do not|don['\u2019]t(?! (?:know|have|remember|think))|avoid"
    r"|remember that|make sure|from now on|at most|no more than)\b",
    re.IGNORECASE,
)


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
    """Quote the user's own words, then as room allows an earlier summary, tools and last reply.

    It is the default summarizer, and needs no model. When room is short it keeps the first task,
    the latest request and rules such as "never …", and first drops nudges such as "continue". It
    knows rules and nudges only by their English words.
    """
    excerpts = _read(request.previous_summary or "")
    excerpts.add(request.messages)
    excerpts.said = _distinct(excerpts.said)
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
    """The first and the latest request, and as many others as there is room for."""
    said, left_out = excerpts.said, excerpts.left_out
    costs = [_cost(line) for line in said]
    if sum(costs) + _cost(_gap(left_out)) <= room:
        return [*said[:1], _gap(left_out), *said[1:]]
    if not said:
        return []
    # The quotes are being cut anyway, and a model's summary may be all that still has the goal.
    room -= min(_cost(excerpts.earlier), room // 4)
    tasks, repeats, nudges = _by_substance(said)
    ends = {(tasks or [0])[0], max(tasks + repeats, default=len(said) - 1)}
    if room < 2 * _SHORTEST_QUOTE and len(said) > 1:
        shares = fair_shares([costs[at] for at in sorted(ends)], room)
        return [_clip(said[at], share) for at, share in zip(sorted(ends), shares, strict=True)]
    if left_out or len(said) > 2:
        room -= _cost(_gap(left_out + len(said)))

    spare = room - sum(min(costs[at], room // 4) for at in ends)
    # Rules hold long after they are said, but they leave half of the room to what is recent.
    rules = [at for at in tasks + repeats if _RULE.search(said[at])]
    rules = sorted(rules, reverse=True)[: max(spare, 0) // (2 * _SHORTEST_QUOTE)]
    chosen = set(ends)
    for at in [*tasks[-1:], *rules, *tasks[::-1], *repeats[::-1], *nudges[::-1]]:
        if at not in chosen:
            if (spare := spare - min(costs[at], _SHORTEST_QUOTE)) < 0:
                break
            chosen.add(at)
    kept = sorted(chosen)
    # The two ends get a quarter of the room each, at the least.
    weights = [max(len(kept) - 2, 2) if at in ends else 2 for at in kept]
    shares = fair_shares([costs[at] for at in kept], room, weights)
    first, *later = (_clip(said[at], share) for at, share in zip(kept, shares, strict=True))
    return [first, _gap(left_out + len(said) - len(kept)), *later]


def _distinct(said: list[str]) -> list[str]:
    """What is said again is quoted where it was said last. The opening request stays too."""
    keys = [line.casefold().rstrip(".! ") for line in said]
    latest = sorted({key: at for at, key in enumerate(keys) if at}.values())
    if latest and keys[latest[0]] == keys[0]:
        del latest[0]
    return [*said[:1], *(said[at] for at in latest)]


def _by_substance(said: list[str]) -> tuple[list[int], list[int], list[int]]:
    """Those that ask for something, those that differ from one only in numbers, and nudges."""
    tasks, repeats, nudges, seen = list[int](), list[int](), list[int](), set[frozenset[str]]()
    for at, line in enumerate(said):
        found = set(_WORD.findall(line.removeprefix(_SAID).casefold()))
        words = frozenset(word for word in found if not _FILLER.fullmatch(word))
        (nudges if len(words) < 2 else repeats if words in seen else tasks).append(at)
        seen.add(words)
    return tasks, repeats, nudges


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
