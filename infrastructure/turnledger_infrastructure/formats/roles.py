"""Joins and separates written messages, for chat templates that demand roles in a fixed order.

As with any rendering, recorded calls depend on every detail here.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from turnledger_domain.messages import Message
from turnledger_infrastructure.formats.arrangement import OPENING
from turnledger_infrastructure.formats.dialect import Dialect
from turnledger_infrastructure.formats.fields import Json, bare_text, noted

RESULTS_SEEN = "[Tool results received.]"


class Written(NamedTuple):
    """A message or item, and whether it is to be one with a neighbour of the same role."""

    value: Json
    joins_next: bool = False
    joins_previous: bool = False

    @classmethod
    def of(cls, value: Json, message: Message) -> "Written":
        if message.role == "system":
            # A provider's own list of system messages goes back as it came.
            return cls(value, not message.origin, not message.origin)
        joins = noted(message, "joins")
        return cls(value, joins in ("next", "both"), joins == "both")


def in_order(format: str, written: Iterable[Written], dialect: Dialect) -> list[Json]:
    if dialect.is_first:
        return [each.value for each in written]
    alternate = "alternate" in dialect.strict
    runs: list[list[Json]] = []
    leading, wanted = True, False
    for value, joins_next, joins_previous in _separated(written) if alternate else written:
        speaker = _speaker(value)
        leading = leading and speaker == "system"
        if speaker == "system":
            joins = leading and (wanted or joins_previous or "one_system" in dialect.strict)
        elif speaker == "assistant":
            joins = alternate
        else:
            joins = speaker == "user" and (wanted or joins_previous or alternate)
        if joins and runs and _speaker(runs[-1][-1]) == speaker:
            runs[-1].append(value)
        else:
            runs.append([value])
        wanted = joins_next
    return [run[0] if len(run) == 1 else joined(format, run) for run in runs]


def with_system(format: str, system: Json, messages: list[Json]) -> list[Json]:
    """The messages, led by one system message that starts with `system`."""
    count = next((i for i, m in enumerate(messages) if _speaker(m) != "system"), len(messages))
    return [joined(format, [system, *messages[:count]]) if count else system, *messages[count:]]


def joined(format: str, run: list[Json]) -> Json:
    """One message that says it all. Its other fields, such as a name or calls, are the last's."""
    kind = "text"
    if format == "openai-responses":
        kind = "output_text" if run[-1]["role"] == "assistant" else "input_text"
    parts = [part for message in run for part in _parts(message.get("content"), kind)]
    texts = [text for part in parts if (text := bare_text([part])) is not None]
    # Anthropic joins neighbours block by block, so this keeps its caches and thinking valid.
    is_text = format != "anthropic" and len(texts) == len(parts)
    return run[-1] | {"content": "\n\n".join(texts) if is_text else parts}


def _parts(content: Any, kind: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": kind, "text": content}] if content else []
    return content or []


def _speaker(value: Json) -> str:
    role = value.get("role")
    if role is None or value.get("type", "message") != "message":
        return "tool" if str(value.get("type")).endswith("_output") else "item"
    if role == "function" or (role == "user" and _results(value)):
        return "tool"
    return "system" if role == "developer" else str(role)


def _results(message: Json) -> list[Json]:
    return [p for p in _parts(message.get("content"), "text") if p.get("type") == "tool_result"]


def _separated(written: Iterable[Written]) -> Iterator[Written]:
    """The user speaks first, and never straight after a tool."""
    last = "system"
    for each in (part for whole in written for part in _results_apart(whole)):
        speaker = _speaker(each.value)
        if last == "system" and speaker not in ("system", "user") and not _compacts(each.value):
            yield Written({"role": "user", "content": OPENING})
        elif (last, speaker) == ("tool", "user"):
            yield Written({"role": "assistant", "content": RESULTS_SEEN})
        last = speaker
        yield each


def _compacts(value: Json) -> bool:
    first = [*_parts(value.get("content"), "text"), value][0]
    return first.get("type") == "compaction"


def _results_apart(written: Written) -> Iterator[Written]:
    message = written.value
    results = _results(message) if message.get("role") == "user" else []
    if results and (said := message["content"][len(results) :]):
        yield Written(message | {"content": results})
        yield Written({"role": "user", "content": said})
    else:
        yield written
