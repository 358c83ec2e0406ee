"""Reads a rollout, after as much of its parent's as it builds on."""

import glob
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from turnledger_domain.blocks import Block, Opaque, Reasoning, Text, ToolResult
from turnledger_domain.messages import Message, Role, Usage
from turnledger_infrastructure.formats.fields import Fields, Json, is_blank, notes
from turnledger_infrastructure.formats.openai_responses import FORMAT, read_item, read_part
from turnledger_infrastructure.importers.agent_content import (
    B,
    Entry,
    Moment,
    Recording,
    admitted,
    count_of,
    is_redacted,
    key_of,
    labels_from,
    object_of,
    or_kept,
    text_of,
    time_of,
)
from turnledger_infrastructure.importers.agent_lines import LineFile, Place, open_lines
from turnledger_infrastructure.importers.codex import context, items
from turnledger_infrastructure.importers.codex.context import Context
from turnledger_infrastructure.importers.codex.items import Item, Unit

# Codex keeps these for itself, and the API has no such fields.
_PRIVATE = ("internal_chat_message_metadata_passthrough", "metadata")

_BOOKKEEPING = ("session_meta", "world_state", "inter_agent_communication_metadata")

_FOLDERS = ("sessions", "archived_sessions")

ENVELOPES = ("session_meta", "response_item", "turn_context", "event_msg", "compacted")


def entries_of(unit: Unit) -> Iterator[Entry]:
    first = unit.items[0]
    derived = first.within is not None
    size = 0 if derived else sum(item.place.size for item in unit.items)
    if unit.kind == "summary":
        yield Entry((first.key,), "summary", size, partial(_summary, first), True)
    elif unit.kind == "response":
        keys = tuple(item.key for item in unit.items)
        yield Entry(keys, "assistant", size, partial(_response, unit), derived)
    seen: list[Role] = []
    for role, start, stop in unit.runs:
        key = key_of(first.key, role, seen.count(role))
        seen.append(role)
        yield Entry((key,), role, size, partial(_prompt, first, role, start, stop), derived)
    for item in unit.items if unit.kind == "stray" else unit.outputs:
        yield Entry((item.key,), "tool", item.place.size, partial(_output, item), derived)


def _prompt(item: Item, role: Role, start: int, stop: int, _: Sequence[int]) -> Message:
    record, value = item.read()
    parts = islice(items.voiced(value), start, stop)
    content = [block for _, part in parts for block in _part(item, part)]
    shape = notes(content="list", instructs=value.get("role") in ("developer", "system"))
    message = Message(role, tuple(content), sent_at=time_of(record), origin=FORMAT, shape=shape)
    return admitted(item.place, message)


def _part(item: Item, part: object) -> list[Block]:
    if items.is_image_tag(text_of(object_of(part).get("text"))):
        return [Opaque(object_of(part))]  # As text, it would be taken for the user's words.
    return or_kept(item.place, part, lambda: [_screened(read_part(Fields(part, "content")))])


def _response(unit: Unit, wanted: Sequence[int]) -> Message:
    read = [item.read() for item in unit.items]
    content = [block for at in wanted for block in _blocks(unit.items[at], read[at][1])]
    # A message with a model is rendered as a new reply, which earlier reasoning cannot lead to.
    follows_reasoning = wanted[0] and items.kind_of(read[wanted[0] - 1][1]) == "reasoning"
    model, usage = (None, None) if follows_reasoning else (unit.model, unit.usage_of(wanted))
    sent_at = time_of(read[wanted[0]][0])
    message = Message("assistant", tuple(content), None, sent_at, model, usage, FORMAT)
    return admitted(unit.items[wanted[0]].place, message)


def _output(item: Item, _: Sequence[int]) -> Message:
    record, value = item.read()
    output = value.get("output")
    if isinstance(output, dict):
        output = [output] if "type" in output else output.get("content", output)
    content = tuple(_blocks(item, value | {"output": _text_or_list(output)}))
    if not (content and isinstance(content[0], ToolResult)):
        content = (ToolResult(text_of(value.get("call_id")), content),)  # type: ignore[arg-type]
    return admitted(item.place, Message("tool", content, sent_at=time_of(record), origin=FORMAT))


def _blocks(item: Item, value: Json) -> list[Block]:
    def read() -> Sequence[Block]:
        sent = _public(value)
        if sent.get("type") == "function_call" and not isinstance(sent.get("arguments"), str):
            sent["arguments"] = json.dumps(sent.get("arguments") or {})
        found = read_item(Fields(sent, "payload"))
        return list(map(_screened, found.content if isinstance(found, Message) else found))

    return or_kept(item.place, value, read)


def _summary(item: Item, _: Sequence[int]) -> Message:
    """It is empty if the file has none, and has no readable text if it is encrypted."""
    record, value = item.read()
    content: tuple[Block, ...] = ()
    if items.kind_of(value) in items.COMPACTIONS:
        if items.is_sendable(value):
            content = (Opaque(_public(value) | {"type": "compaction"}),)
    elif item.within is not None:
        content = (Text(items.words_of(value)),)
    if not content and not is_blank(text := object_of(record.get("payload")).get("message")):
        content = (Text(text_of(text)),)
    return admitted(item.place, Message("summary", content, sent_at=time_of(record), origin=FORMAT))


def _screened(block: B) -> B | Opaque:
    """Codex does not send what it does not know either. With no `type`, a value is only kept."""
    if isinstance(block, ToolResult):
        return replace(block, content=tuple(map(_screened, block.content)))
    if isinstance(block, Reasoning) and is_redacted(block.encrypted or ""):
        # OpenAI would refuse every request that held it.
        return replace(block, encrypted=None)
    if isinstance(block, Opaque) and not items.is_sendable(block.value):
        return Opaque({"unknown": block.value}, block.text)
    return block


def _public(value: Json) -> Json:
    return {name: field for name, field in value.items() if name not in _PRIVATE}


def _text_or_list(output: object) -> object:
    if isinstance(output, str | list):
        return output
    return "" if output is None else json.dumps(output, ensure_ascii=False)


class _Stage(NamedTuple):
    """A context: the first `kept` units of the one before, and then `units`."""

    kept: int
    units: list[Unit]
    rollback: str | None


class Rollout:
    def __init__(self) -> None:
        self.title: str | None = None
        self.cwd: str | None = None
        self._context = Context()
        self._past: list[_Stage] = []
        self._kept = 0
        self._rollback: str | None = None
        self._model: str | None = None
        self._counted: object = None
        self._thread = ""
        self._seen = Counter[str]()
        self._previous: tuple[object, ...] = ()

    @property
    def is_empty(self) -> bool:
        return not (self._context.units or any(stage.units for stage in self._past))

    def moments(self) -> Iterator[Moment]:
        ends = [0]  # How many entries the first so many units have.
        for kept, units, key in (*self._past, self._stage()):
            del ends[kept + 1 :]
            moment = Moment(ends[kept], [], key)
            for unit in units:
                moment.entries.extend(entries_of(unit))
                ends.append(moment.kept + len(moment.entries))
            yield moment

    def add(self, place: Place, record: Json, thread: str) -> None:
        """`thread` is the id of the rollout that the line is in."""
        self._thread = thread
        kind, payload = record.get("type"), object_of(record.get("payload"))
        if "payload" not in record and items.kind_of(record) in items.KNOWN:
            kind, payload = "response_item", record  # The earliest files have no envelope.
        previous, self._previous = self._previous, (record, kind)
        is_said = kind in ("response_item", "compacted") or payload.get("type") == "user_message"
        if is_said and "timestamp" in record and previous == self._previous:
            place.remark("The line is doubled: it repeats the one before. It was imported once.")
        elif kind == "response_item":
            if items.kind_of(payload) not in items.KNOWN:
                place.remark("The item is of an unknown type. It was kept, and is not sent.")
            self._context.add(self._item(place, record, payload), payload, self._model)
        elif kind == "compacted":
            line = self._item(place, record, payload)
            self._past.append(self._stage())
            self._context = context.compacted(self._context.units, line, payload)
            self._kept, self._rollback = 0, None
        elif kind == "event_msg":
            self._event(place, record, payload)
        elif kind == "turn_context":
            self._model = text_of(payload.get("model")) or self._model
            self.cwd = self.cwd or text_of(payload.get("cwd"))
        elif kind not in _BOOKKEEPING and not (
            kind is None and record.keys() & {"record_type", "id"}
        ):
            place.file.remarks.unknown(place.line, kind)

    def _event(self, place: Place, record: Json, event: Json) -> None:
        """Most events repeat an item, for display."""
        match event.get("type"):
            case "user_message":
                typed = items.as_item(event)
                self._context.add_typed(self._item(place, record, typed), typed)
            case "thread_rolled_back":
                self._past.append(self._stage())
                self._kept = context.roll_back(
                    self._context.units, count_of(event.get("num_turns"))
                )
                self._context = Context(self._context.units)
                self._rollback = self._item(place, record, event).key
            case "token_count":
                self._count(object_of(event.get("info")))
            case "thread_name_updated":
                self.title = text_of(event.get("thread_name")) or self.title
            case "task_started":
                self._context.end_response()
            case "task_complete" | "turn_aborted":
                self._context.end_turn()

    def _stage(self) -> _Stage:
        return _Stage(self._kept, self._context.units[self._kept :], self._rollback)

    def _count(self, info: Json) -> None:
        """The same counts are written again whenever the rate limits are."""
        last, response = object_of(info.get("last_token_usage")), self._context.response
        if not last or info == self._counted:
            return
        self._counted = info
        if response:
            names = "input", "output", "cached_input", "cache_write_input"
            sent, output, read, written = (count_of(last.get(f"{name}_tokens")) for name in names)
            usage = Usage(max(sent - read - written, 0), output, read, written)
            response.counts.append((len(response.items) - 1, usage))

    def _item(self, place: Place, record: Json, value: Json) -> Item:
        """Lines have no ids. One that is lost or mended must not change the keys of the rest."""
        marks = record.get("timestamp"), record.get("type"), value.get("type"), value.get("call_id")
        identity = key_of(self._thread, *map(text_of, marks))
        self._seen[identity] += 1
        return Item(key_of(identity, self._seen[identity]), place, items.likeness(value))


def header_of(file: LineFile) -> Json:
    """The first one names the file. A fork goes on with a copy of its parent's."""
    return next(filter(None, map(as_header, file.head())), {})


def as_header(record: Json) -> Json:
    if record.get("type") == "session_meta":
        return object_of(record.get("payload"))
    is_bare = record.keys() >= {"id", "timestamp", "instructions"}
    return record if is_bare and not record.keys() & {"type", "role", "messages"} else {}


def find_rollout(thread: str, near: Path) -> Path | None:
    for path in _candidates(thread, near.absolute()):
        with suppress(OSError), open_lines(path) as file:
            if text_of(header_of(file).get("id")) == thread:
                return path
    return None


def _candidates(thread: str, near: Path) -> Iterator[Path]:
    home = next((folder.parent for folder in near.parents[:4] if folder.name in _FOLDERS), None)
    if thread.replace("-", "").isalnum():
        pattern = f"*{glob.escape(thread[:100])}.jsonl"
        yield from near.parent.glob(pattern)
        for folder in _FOLDERS if home else ():
            yield from (home / folder).rglob(pattern) if home else ()
    yield from filter(Path.is_file, sorted(near.parent.glob("*.jsonl")))


def recognises(record: Json) -> bool:
    return bool(as_header(record)) or ("payload" in record and record.get("type") in ENVELOPES)


def likely_id(record: Json) -> str | None:
    return text_of(as_header(record).get("id")) or None


@contextmanager
def read(file: LineFile) -> Iterator[list[Recording]]:
    header, rollout = header_of(file), Rollout()
    with ExitStack() as stack:
        inherited, whole = _ancestors(file, header, stack)
        for parent, base in reversed(inherited):
            ordinal, offset = base.get("end_ordinal_exclusive"), base.get("end_byte_offset")
            for place, record in parent:
                at, end = count_of(record.get("ordinal", place.line - 1)), count_of(ordinal)
                if (at >= end) if ordinal is not None else (place.offset >= count_of(offset)):
                    break
                rollout.add(place, record, base["thread_id"])
        for place, record in file:
            rollout.add(place, record, text_of(header.get("id")))
        yield [] if rollout.is_empty else [_recording(file, header, rollout, whole)]


def _ancestors(
    file: LineFile, header: Json, stack: ExitStack
) -> tuple[list[tuple[LineFile, Json]], bool]:
    """Each rollout that is built on, the nearest first, and whether all of them were found."""
    found: list[tuple[LineFile, Json]] = []
    seen = {text_of(header.get("id"))}
    while base := object_of(header.get("history_base")):
        thread = text_of(base.get("thread_id"))
        path = None if not thread or thread in seen else find_rollout(thread, file.path)
        if path is None:
            file.remarks.add(
                1,
                f"The fork's earlier history is missing: its parent's rollout ({thread[:80]}) was "
                "not found. Put that beside this file, and import this one again.",
            )
            return found, False
        seen.add(thread)
        found.append((stack.enter_context(open_lines(path)), base))
        header = header_of(found[-1][0])
    return found, True


def _recording(file: LineFile, header: Json, rollout: Rollout, whole: bool) -> Recording:
    subagent = object_of(object_of(header.get("source")).get("subagent"))
    spawn = object_of(subagent.get("thread_spawn"))
    labels = labels_from(
        cwd=header.get("cwd") or rollout.cwd,
        git_branch=object_of(header.get("git")).get("branch"),
        agent_version=header.get("cli_version"),
        forked_from=header.get("forked_from_id"),
    )
    parent = text_of(spawn.get("parent_thread_id") or header.get("parent_thread_id"))
    given = header.get("base_instructions") or header.get("instructions")
    instructions = text_of(object_of(given).get("text", given))
    id = text_of(header.get("id")) or f"codex-{key_of(file.path.name)}"
    title = rollout.title
    return Recording(
        id, rollout.moments, labels, title, parent or None, instructions or None, whole
    )
