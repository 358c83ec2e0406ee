"""The one rule for whether today's code does what was recorded.

A request in the format that was recorded must be the same JSON. Any other is reduced to what was
said, called and answered. Either way, parallel results may come in any order.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import groupby, takewhile
from typing import Any, TypeAlias

from turnledger.features.model_calls.credentials import Credentials
from turnledger.features.model_calls.parameters import recordable
from turnledger.text.request_diff import Difference, compare_requests, compare_values
from turnledger_domain.blocks import Block, Media, Opaque, Text, ToolResult
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.messages import Message
from turnledger_infrastructure.formats.arrangement import SUMMARY
from turnledger_infrastructure.formats.media import url_of
from turnledger_infrastructure.llm.tools import functions_in

Json: TypeAlias = dict[str, Any]
Mask: TypeAlias = str | re.Pattern[str] | Callable[[str], str]

_MASKED = "[masked]"
# An SDK's `.stream` sends the same request as its `create`, without being given this.
_NEVER_COMPARED = ("stream",)
# A clip says where the whole of it is kept. That is the recorded place, unless the guard cannot
# tell that it is in a replay: a host's wrapper may call `send` in a thread of its own.
_ADDRESS = re.compile(
    r'fetch version \d+ of session .+?(?=\.\])|with session_id=".+?", version=\d+(?=\.\])'
)
_CLIP = re.compile(r"(.*) \[… \d+ characters left out …\] (.*)(\n\[Clipped from .*)", re.DOTALL)
# That address takes its room from the excerpt, at up to this many characters for each of its own.
_EXCERPT_PER_CHARACTER = 6


class Matcher:
    def __init__(self, masks: Iterable[Mask], ignored: Iterable[str]) -> None:
        self._masks = [mask if callable(mask) else _masking(mask) for mask in masks]
        self._ignored = {*ignored, *_NEVER_COMPARED}

    def requests(self, recorded: Mapping[str, Any], sent: Mapping[str, Any]) -> Difference | None:
        """Both lose their credentials by today's rules, whichever release recorded the call."""
        if recorded == sent:
            return None
        old, new = (recordable(request, Credentials()) for request in (recorded, sent))
        return self._first(old, new)

    def conversations(
        self,
        recorded: Sequence[Message],
        sent: Sequence[Message],
        params: tuple[Mapping[str, Any], Mapping[str, Any]],
    ) -> Difference | None:
        """A recorded parameter that is not sent may be the real model's own, so it is left out."""
        old, new = (recordable(each, Credentials()) for each in params)
        old = {name: old[name] for name in new if name in old}
        if "tools" in new:
            old["tools"], new["tools"] = (functions_in(each.get("tools")) for each in (old, new))
        return self._first(old | {"messages": gist(recorded)}, new | {"messages": gist(sent)})

    def histories(self, recorded: Sequence[Message], sent: Sequence[Message]) -> Difference | None:
        """For a call with no recorded request, whose prompt and compactions may be unknown too."""
        old, new = gist(recorded), gist(sent)
        if not any(entry["role"] == "system" for entry in old):
            new = [entry for entry in new if entry["role"] != "system"]
        if any(map(is_summary, (*recorded, *sent))):
            old, new = _since_the_last_reply(old, new)
        return self._first({"messages": old}, {"messages": new})

    def results(self, recorded: Sequence[Message], sent: Sequence[Message]) -> Difference | None:
        """Only the latest results. No request had them, so today's may be the first to clip one."""
        old, new = gist(recorded), gist(sent)
        ours, theirs = (list(takewhile(_is_result, reversed(each)))[::-1] for each in (old, new))
        for place, (was, now) in enumerate(zip(ours, theirs, strict=False)):
            ours[place] = now if _ADDRESS.search(now["text"]) else was
        return self._first({"messages": new[: len(new) - len(theirs)] + ours}, {"messages": new})

    def arguments(self, recorded: str, given: str) -> Difference | None:
        old, new = (self._masked(_parsed(text)) for text in (recorded, given))
        return compare_values(old, new, "arguments")

    def _first(self, old: Json, new: Json) -> Difference | None:
        old, new = (
            {name: self._masked(value) for name, value in each.items() if name not in self._ignored}
            for each in (old, new)
        )
        return None if old == new else next(iter(compare_requests(old, _aligned(old, new))), None)

    def _masked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._masked(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._masked(item) for item in value]
        for mask in self._masks if isinstance(value, str) else ():
            value = mask(value)
        return value


def _masking(pattern: str | re.Pattern[str]) -> Callable[[str], str]:
    try:
        compiled = re.compile(pattern)
    except (re.error, TypeError) as error:
        raise InvalidArgument(
            f"A mask is a regular expression or a function from text to text. {pattern!r}: {error}."
        ) from None
    return lambda text: compiled.sub(_MASKED, text)


def _aligned(old: Any, new: Any) -> Any:
    """`new`, with the spelling of `old` wherever the two differ in a way that does not count."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: _aligned(old.get(name), item) for name, item in new.items()}
    if isinstance(old, list) and isinstance(new, list):
        ordered = _results_in_order(old, new)
        return [*map(_aligned, old, ordered), *ordered[len(old) :]]
    if isinstance(old, str) and isinstance(new, str) and _is_same_clip(old, new):
        return old
    return new


def _results_in_order(old: list[Any], new: list[Any]) -> list[Any]:
    ordered: list[Any] = []
    for is_result, run in groupby(new, lambda item: _answered_by(item) is not None):
        items = list(run)
        if is_result:
            ids = [_answered_by(item) for item in old[len(ordered) : len(ordered) + len(items)]]
            places = {id: place for place, id in reversed(list(enumerate(ids)))}
            items.sort(key=lambda item: places.get(_answered_by(item), len(ids)))
        ordered += items
    return ordered


def _answered_by(item: object) -> str | None:
    """The id of the call that a message, a block or an item answers, in any provider's format."""
    match item:
        case {"role": "tool", "tool_call_id": str(id)}:
            return id
        case {"type": "tool_result", "tool_use_id": str(id)}:
            return id
        case {"type": str(kind), "call_id": str(id)} if kind.endswith("_output"):
            return id
    return None


def _is_same_clip(old: str, new: str) -> bool:
    if old == new or not (addresses := [_ADDRESS.search(text) for text in (old, new)])[0]:
        return old == new
    bare = [_ADDRESS.sub("", text) for text in (old, new)]
    one, other = map(_CLIP.fullmatch, bare)
    if not (one and other and addresses[1] and addresses[0][0] != addresses[1][0]):
        return bare[0] == bare[1]
    shorter, longer = sorted((one, other), key=lambda clip: len(clip[1]) + len(clip[2]))
    # The search for an excerpt that fits also stops within a few hundredths of its aim.
    room = _EXCERPT_PER_CHARACTER * max(len(addresses[0][0]), len(addresses[1][0]))
    return (
        len(longer[0]) - len(shorter[0]) <= room + len(longer[0]) // 25
        and longer[1].startswith(shorter[1])
        and longer[2].endswith(shorter[2])
        and longer[3] == shorter[3]
    )


def is_summary(message: Message) -> bool:
    return message.role == "summary" or (message.role == "user" and SUMMARY in message.text)


def gist(messages: Iterable[Message]) -> list[Json]:
    """What was said, called and answered, without ids, reasoning or any format's spelling."""
    entries: list[Json] = []
    places: dict[str, int] = {}
    for role, run in groupby(messages, _role):
        group = list(run)
        if role == "tool":
            results = [message.result for message in group if message.result]
            results.sort(key=lambda result: places.get(result.call_id, len(places)))
            entries += [{"role": role, "text": _words(result.content)} for result in results]
            continue
        entries.append({"role": role, "text": _words(b for m in group for b in m.content)})
        if calls := [call for message in group for call in message.tool_calls]:
            places = {call.id: place for place, call in enumerate(calls)}
            entries[-1]["calls"] = [{c.name: _parsed(c.arguments)} for c in calls]
    return entries


def _is_result(entry: Json) -> bool:
    return bool(entry["role"] == "tool")


def _role(message: Message) -> str:
    return "user" if message.role in ("context", "summary") else message.role


def _words(blocks: Iterable[Block]) -> str:
    def word(block: Block) -> str:
        if isinstance(block, Media):
            return f"[{block.kind} {sha256((url_of(block) or '').encode()).hexdigest()[:12]}]"
        return block.text if isinstance(block, Text | Opaque | ToolResult) else ""

    return "\n\n".join(text for text in map(word, blocks) if text.strip())


def _since_the_last_reply(old: list[Json], new: list[Json]) -> tuple[list[Json], list[Json]]:
    """What came earlier was compared at earlier calls. A summary may lead the first message."""
    count = next((n for n, e in enumerate(reversed(old)) if e["role"] == "assistant"), 1)
    ours, theirs = old[len(old) - count :], new[max(len(new) - count, 0) :]
    if len(ours) == len(theirs) == 1 and ours[0]["role"] == theirs[0]["role"] == "user":
        shorter, longer = sorted((ours[0]["text"], theirs[0]["text"]), key=len)
        theirs = ours if longer.endswith(f"\n\n{shorter}") else theirs
    earlier = new[: len(new) - len(theirs)]
    return earlier + ours, earlier + theirs


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments) if arguments.strip() else {}
    except (ValueError, RecursionError):
        return arguments
