"""Follows a rollout line by line, and keeps each context that a later line did away with."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from turnledger_domain.messages import Usage
from turnledger_infrastructure.formats.spelling import Json
from turnledger_infrastructure.transcripts.agents.content import count_of, object_of, text_of
from turnledger_infrastructure.transcripts.agents.lines import Place
from turnledger_infrastructure.transcripts.agents.recording import Moment, key_of
from turnledger_infrastructure.transcripts.codex import edits, items
from turnledger_infrastructure.transcripts.codex.context import Context
from turnledger_infrastructure.transcripts.codex.messages import entries_of
from turnledger_infrastructure.transcripts.codex.units import Item, Unit

_BOOKKEEPING = ("session_meta", "world_state", "inter_agent_communication_metadata")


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
            self._context = edits.compacted(self._context.units, line, payload)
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
                self._kept = edits.roll_back(self._context.units, count_of(event.get("num_turns")))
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
