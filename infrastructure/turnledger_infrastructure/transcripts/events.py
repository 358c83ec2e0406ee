"""Turns plain event lines into messages, supplying the call ids that the lines leave out."""

import reprlib
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import count
from typing import cast

from turnledger_domain.blocks import Block, ToolCall, ToolResult
from turnledger_domain.errors import InvalidArgument
from turnledger_domain.intake import admit
from turnledger_domain.messages import Message, Role
from turnledger_infrastructure.transcripts.containers import Body
from turnledger_infrastructure.transcripts.conversation import BadLine, Conversation, at_line
from turnledger_infrastructure.transcripts.event_lines import EventLine, event_type, read_event_line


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
