"""Turns plain event lines into messages, supplying the call ids that the lines leave out.

Each field has several spellings, and two that differ on one line are an error:
- Words: `content` or `text`. A result may also be `output`, `result` or `tool_output`.
- The tool: `name`, `tool`, `tool_name` or `toolName`.
- Its input: `input`, `arguments`, `args`, `parameters` or `tool_input`.
- The call: `call_id`, `tool_call_id`, `tool_use_id` or their camelCase forms, and failing those
  `id`.
- Failure: `is_error` or `isError`. An `error` implies it, and stands in for missing output.

An `assistant` line and the `tool_use` lines after it become one message.
"""

import json
import re
import reprlib
from collections import defaultdict, deque
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import Any, cast

import msgspec

from turnledger_domain.blocks import Block, Text, ToolCall, ToolResult
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message, Role
from turnledger_domain.values import checked_time
from turnledger_infrastructure.importers import omissions
from turnledger_infrastructure.importers.containers import Body, checked_json, spelling
from turnledger_infrastructure.importers.conversation import BadLine, Conversation, at_line
from turnledger_infrastructure.importers.records import Record

_ROLES = {
    "system": ("system",),
    "user": ("user",),
    "assistant": ("assistant",),
    "tool_use": ("assistant", "tool"),
    "tool_result": ("tool", "user"),
}
_CALL_ID = ("tool_use_id", "tool_call_id", "call_id", "toolUseId", "toolCallId", "callId")
_TOOL_NAME = ("name", "tool_name", "toolName", "tool")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# As seconds this is the year 5138, and as milliseconds it is 1973.
_FIRST_MILLISECONDS = 10**11
# Eight digits are an ISO date.
_NUMBER = re.compile(r"(?!\d{8}$)\d+(\.\d+)?", re.ASCII)


class EventLine(msgspec.Struct):
    """A line of a known type. `extra` holds the keys that no other field took."""

    line: int
    type: str
    extra: dict[str, Any]
    sent_at: datetime | None = None
    content: tuple[Text, ...] = ()
    call_id: str | None = None
    tool: str | None = None
    arguments: str = "{}"
    is_error: bool = False
    warning: str | None = None


def event_type(value: object) -> str:
    return spelling(value.get("type")) if isinstance(value, dict) else ""


def is_event_log(entries: list[Record]) -> bool:
    """Whether some entry can only be an event. Text with a `role` is a message as it stands."""
    return any(
        (kind := event_type(entry.value)) in _ROLES
        and (kind.startswith("tool_") or "role" not in entry.value)
        for entry in entries
    )


def read_event_line(entry: Record) -> EventLine | None:
    """The event, or None if its type is unknown."""
    kind = event_type(entry.value)
    if not kind:
        raise BadLine(entry.line, 'Expected an event like the others: an object with a "type".')
    if kind not in _ROLES:
        omissions.require_bookkeeping(entry.line, kind, checked_json(entry))
        return None
    event = EventLine(entry.line, kind, checked_json(entry))
    del event.extra["type"]
    role = event.extra.pop("role", None)
    if role is not None and spelling(role) not in _ROLES[kind]:
        raise BadLine(event.line, f"The role {reprlib.repr(role)} contradicts the type {kind!r}.")
    event.sent_at = _time(event)
    {"tool_use": _read_call, "tool_result": _read_result}.get(kind, _read_speech)(event)
    return event


def _read_speech(event: EventLine) -> None:
    may_be_null = event.type == "assistant" and event.extra.keys() & {"content", "text"}
    given = _take(event, "content", "text")
    content = _texts(given)
    if content is None or (given is None and not may_be_null):
        raise BadLine(
            event.line, f'An event of type {event.type!r} needs "content": text, or text blocks.'
        )
    event.content = content
    if key := omissions.unread_calls(event.extra):
        raise _unread(event, key, "Write each call as a tool_use event.")
    if not content and (key := omissions.unread_key(event.extra)):
        raise _unread(event, key, 'Put the words in "content".')


def _unread(event: EventLine, key: str, advice: str) -> BadLine:
    return BadLine(event.line, f"{reprlib.repr(key)} is not read, and would be lost. {advice}")


def _read_call(event: EventLine) -> None:
    _read_call_reference(event)
    if event.tool is None:
        raise BadLine(event.line, 'A tool_use event needs a "name".')
    arguments = _take(event, "input", "arguments", "args", "parameters", "tool_input")
    if arguments is not None:
        event.arguments = arguments if isinstance(arguments, str) else _as_json(arguments)
    elif key := omissions.unread_key(event.extra):
        raise _unread(event, key, 'Put the arguments in "input".')
    elif any(isinstance(value, dict) for value in event.extra.values()):
        event.warning = 'Found no "input", so the call has no arguments.'


def _read_result(event: EventLine) -> None:
    _read_call_reference(event)
    if event.tool:
        event.extra["name"] = event.tool
    is_error = _take(event, "is_error", "isError")
    if is_error not in (None, True, False):
        raise BadLine(event.line, f'"is_error" is true or false, not {reprlib.repr(is_error)}.')
    error = event.extra.get("error")
    event.is_error = bool(error if is_error is None else is_error)
    output = _take(event, "content", "output", "result", "text", "tool_output")
    if output is None and error and error is not True:
        output = event.extra.pop("error")
    if output is None and (key := omissions.unread_key(event.extra)):
        raise _unread(event, key, 'Put the result in "content".')
    if output is None and event.extra.keys() - {"name", "id", "error"}:
        event.warning = 'Found no "content" or "output", so the result is empty.'
    event.content = _texts(output) or (Text("" if output in (None, "") else _as_json(output)),)


def _read_call_reference(event: EventLine) -> None:
    # Beside a more exact spelling, "id" is the id of the line itself.
    call_id = _take(event, *_CALL_ID)
    if call_id in (None, ""):
        call_id = _take(event, "id")
    if not isinstance(call_id, str | int | None) or isinstance(call_id, bool):
        raise BadLine(event.line, f"A call's id is text or a number, not {reprlib.repr(call_id)}.")
    event.call_id = None if call_id in (None, "") else str(call_id)
    tool = _take(event, *_TOOL_NAME)
    if not isinstance(tool, str | None):
        raise BadLine(event.line, f"A tool's name is text, not {reprlib.repr(tool)}.")
    event.tool = tool or None


def _take(event: EventLine, *names: str) -> Any:
    """Remove and return the one value that the line gives under any of these names."""
    given = [(name, value) for name in names if (value := event.extra.pop(name, None)) is not None]
    for name, value in given[1:]:
        if value != given[0][1]:
            raise BadLine(event.line, f'"{given[0][0]}" and "{name}" differ. Keep one of them.')
    return given[0][1] if given else None


def _texts(content: object) -> tuple[Text, ...] | None:
    if content is None or isinstance(content, str):
        return (Text(content),) if content else ()
    if not isinstance(content, list):
        return None
    texts = []
    for block in content:
        if event_type(block) != "text" or not isinstance(block.get("text"), str):
            return None
        extra = {key: value for key, value in block.items() if key not in ("type", "text")}
        texts.append(Text(block["text"], extra=extra or None))
    return tuple(texts)


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _time(event: EventLine) -> datetime | None:
    given = event.extra.pop("ts", None)
    if given in (None, ""):
        return None
    ts = float(given) if isinstance(given, str) and _NUMBER.fullmatch(given) else given
    try:
        if not isinstance(ts, int | float) or isinstance(ts, bool):
            return checked_time(ts, "ts")
        if abs(ts) < _FIRST_MILLISECONDS:
            return _EPOCH + timedelta(seconds=ts)
        return _EPOCH + timedelta(milliseconds=ts)
    except (InvalidArgument, OverflowError):
        raise BadLine(
            event.line,
            f'"ts" is seconds or milliseconds since 1970, or ISO 8601, not {reprlib.repr(given)}.',
        ) from None


def read_events(body: Body) -> Conversation:
    if body.system:
        raise BadLine(body.system.line, 'Among events, write "system" as an event of that type.')
    events = []
    unknown: dict[str, list[int]] = defaultdict(list)
    for entry in body.entries:
        if event := read_event_line(entry):
            events.append(event)
        else:
            unknown[event_type(entry.value)].append(entry.line)
    _supply_ids(events)
    warnings = [_skipped(kind, lines) for kind, lines in unknown.items()]
    warnings += [at_line(event.line, event.warning) for event in events if event.warning]
    return Conversation("events", [_message(*group) for group in _by_message(events)], warnings)


def _skipped(kind: str, lines: list[int]) -> str:
    which = "1 line" if len(lines) == 1 else f"{len(lines)} lines, from here on,"
    return at_line(lines[0], f"Skipped {which} of unknown type {reprlib.repr(kind)}.")


class _OpenCalls:
    """The calls of one exchange. `Exchange` searches a list, which a long log makes quadratic."""

    def __init__(self) -> None:
        self.answered: set[int] = set()
        self._queues: dict[tuple[str, str | None], deque[EventLine]] = defaultdict(deque)

    def add(self, call: EventLine) -> None:
        for key in ("any", None), ("id", call.call_id), ("tool", call.tool):
            self._queues[key].append(call)

    def take_oldest(self, by: str = "any", value: str | None = None) -> EventLine | None:
        queue = self._queues[by, value]
        while queue:
            call = queue.popleft()
            if id(call) not in self.answered:
                self.answered.add(id(call))
                return call
        return None


def _supply_ids(events: list[EventLine]) -> None:
    taken = {event.call_id for event in events}
    fresh = (call_id for n in count(1) if (call_id := f"call_{n}") not in taken)
    tools = {event.tool for event in events if event.type == "tool_use"}
    calls, passed_over = _OpenCalls(), None
    for event in events:
        if event.type == "user" or (event.type in ("assistant", "tool_use") and calls.answered):
            passed_over = None if event.type == "user" else calls.take_oldest() or passed_over
            calls = _OpenCalls()
        if event.type == "tool_use":
            event.call_id = event.call_id or next(fresh)
            calls.add(event)
        elif event.type == "tool_result" and event.call_id:
            calls.take_oldest("id", event.call_id)
        elif event.type == "tool_result":
            # One tool's result must not answer another's call, but a name that no call has may
            # be another spelling.
            is_known = event.tool in tools
            call = calls.take_oldest("tool", event.tool) if is_known else calls.take_oldest()
            event.call_id = call.call_id if call else next(fresh)
            if call and event.tool and not is_known:
                event.warning = (
                    f"No call is named {reprlib.repr(event.tool)}, so this result was paired "
                    f"with the call on line {call.line}."
                )
            elif call and passed_over and not is_known:
                event.warning = (
                    f"This result has no id, and was paired with the call on line {call.line}. "
                    f"It may belong to the unanswered call on line {passed_over.line}."
                )


def _by_message(events: list[EventLine]) -> Iterator[list[EventLine]]:
    group: list[EventLine] = []
    for event in events:
        if group and not (event.type == "tool_use" and group[0].type in ("assistant", "tool_use")):
            yield group
            group = []
        group.append(event)
    yield group


def _message(*events: EventLine) -> Message:
    first = events[0]
    role = {"tool_use": "assistant", "tool_result": "tool"}.get(first.type, first.type)
    sent_at = next((event.sent_at for event in events if event.sent_at), None)
    content: list[Block] = []
    for event in events:
        if event.type == "tool_use":
            if event.sent_at and event.sent_at != sent_at:
                event.extra["ts"] = event.sent_at.isoformat()
            call = (event.call_id or "", event.tool or "", event.arguments)
            content.append(ToolCall(*call, extra=event.extra or None))
        elif event.type == "tool_result":
            content.append(ToolResult(event.call_id or "", event.content, event.is_error))
        else:
            content += event.content
    extra = None if first.type == "tool_use" else first.extra or None
    try:
        return admit(Message(cast(Role, role), tuple(content), sent_at=sent_at, extra=extra))
    except InvalidArgument as error:
        raise BadLine(first.line, str(error)) from None
