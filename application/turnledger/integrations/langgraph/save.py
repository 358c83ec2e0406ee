"""A checkpoint, or a task's writes, as one commit with the messages that it brings."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from langgraph.checkpoint.base import WRITES_IDX_MAP
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.constants import START
from langgraph.types import Send
from msgspec.structs import replace

from turnledger import SessionHandle
from turnledger.extend import Batch, as_copy, is_quotable
from turnledger.integrations.langgraph import live_context
from turnledger.integrations.langgraph.events import Checkpointed, Wrote
from turnledger.integrations.langgraph.live_context import Update, read_update, updated, with_writes
from turnledger.integrations.langgraph.messages import Packer, sealed
from turnledger.integrations.langgraph.references import Intake, Referrer
from turnledger.integrations.langgraph.thread import ROOT, Step, Thread

LABEL = "langgraph"

_PLAIN_METADATA = ("source", "step", "parents")
_REFERENCES = ("$message", "$messages", "$dict", "$dicts", "$content")


class Form(NamedTuple):
    """`channel` holds the conversation. If `sealed`, all text goes through the serializer."""

    channel: str
    serde: SerializerProtocol
    sealed: bool

    def intake(self, batch: Batch) -> Intake:
        return Intake(batch.state(Thread), batch.version, self.serde, sealed=self.sealed)


class Recording:
    """A new message that is `copied_from` another thread is erased with its original.

    What comes from `update_state` `is_input`: no model has just made it.
    """

    def __init__(
        self,
        session: SessionHandle,
        batch: Batch,
        form: Form,
        *,
        copied_from: Thread | None = None,
        is_input: bool = False,
    ) -> None:
        self._is_input = is_input
        self._session, self._batch, self._form, self._source = session, batch, form, copied_from
        self._thread, self._channel = batch.state(Thread), form.channel
        if LABEL not in session.labels:
            batch.label([LABEL])
        self._start()

    def checkpoint(
        self,
        namespace: str,
        parent_id: str | None,
        checkpoint: Mapping[str, Any],
        metadata: Mapping[str, Any],
        changed: Mapping[str, object],
    ) -> None:
        thread, intake, values = self._thread, self._intake, checkpoint["channel_values"]
        parent, step = thread.step(namespace, parent_id), thread.step(namespace, checkpoint["id"])
        # A reducer of the host's own may empty the conversation with no removal that we know.
        if values.get(self._channel) == [] and namespace == ROOT and thread.is_latest(parent):
            intake = self._clear()
        held = self._held(checkpoint, parent)
        said = held
        if START in values:
            said = updated(held, self._input(values[START], held), intake.id_of)
            if namespace == ROOT:  # A reply that comes as input was made by some earlier run.
                self._mark_as_paid()
        kept = self._kept(checkpoint, parent, changed)
        frame = {k: v for k, v in checkpoint.items() if k not in ("id", "channel_values")}
        event = Checkpointed(
            checkpoint["id"],
            self._plain.pack(frame),
            self._metadata(metadata),
            namespace,
            parent_id,
            {name: self._pack(v) for name, v in values.items() if name not in kept},
            kept,
            intake.span(said),
            intake.ids,
        )
        if step.checkpoint and not step.is_dropped and replace(step.checkpoint, ids={}) == event:
            return
        wanted = self._with_writes(said, step.updates)
        if namespace == ROOT:
            wanted = live_context.carried_on(event, wanted, intake)
        leads = live_context.leads(thread, event, wanted, live_context.own_context(self._batch))
        self._store(wanted if leads else None, event)

    def writes(
        self, namespace: str, id: str, task: str, path: str, writes: Sequence[tuple[str, Any]]
    ) -> None:
        thread, intake, batch = self._thread, self._intake, self._batch
        step = thread.step(namespace, id)
        indexed = [(WRITES_IDX_MAP.get(name, n), name, v) for n, (name, v) in enumerate(writes)]
        fresh = [write for write in indexed if write[0] < 0 or (task, write[0]) not in step.writes]
        if not fresh:
            return
        before = self._before(step, namespace)
        update = self._update(fresh, before)
        if update.removed and namespace == ROOT and thread.is_latest(step):
            live = live_context.own_context(batch)
            if set(live).isdisjoint(updated(live, update, intake.id_of)):
                intake = self._clear()
                update = self._update(fresh, before)
        packed = [(index, name, self._pack(value)) for index, name, value in fresh]
        wrote = Wrote(id, task, [write for write in packed if write[0] >= 0], namespace, path)
        wrote = replace(wrote, removed=update.removed, said=intake.span(update.said))
        events = [replace(wrote, ids=intake.ids)] if wrote.writes or intake.ids else []
        live = live_context.own_context(batch)
        # An interrupt or an error often rewords the message at hand, and is erased with it.
        if special := [write for write in packed if write[0] < 0]:
            at_hand = {*live[-1:], *(call.version for call in batch.open_calls)}
            events += [Wrote(id, task, special, namespace, path, may_quote=tuple(at_hand))]

        if not (checkpoint := step.checkpoint):
            self._store(None, *events)
            return
        known = self._with_writes(thread.versions(checkpoint.conversation), step.updates)
        leads = live_context.leads(thread, checkpoint, known, live)
        self._store(updated(live, update, intake.id_of) if leads else None, *events)

    def _start(self) -> None:
        self._intake = self._form.intake(self._batch)
        self._referrer, self._plain = Referrer(self._intake), Packer(self._form.serde)

    def _clear(self) -> Intake:
        """It goes before any new message, whose version it moves."""
        if live_context.own_context(self._batch):
            self._batch.clear(reason="The graph removed every message.")
        self._start()
        return self._intake

    def _update(self, writes: Sequence[tuple[int, str, Any]], before: list[int]) -> Update:
        values = (value for _, name, value in writes if name == self._channel)
        updates = [read_update(value, self._intake, before) for value in values]
        return Update(
            tuple(id for each in updates for id in each.removed),
            [version for each in updates for version in each.said],
        )

    def _pack(self, value: Any) -> Any:
        packed = self._referrer.pack(value)
        match packed:
            case {"$messages": _} | {"$dicts": _}:
                return packed
            case [*items] if all(isinstance(item, Send) for item in value):
                return [self._seal(item) for item in items]
        return self._seal(packed)

    def _seal(self, packed: Any) -> Any:
        if not self._form.sealed:
            return packed
        calls = list(filter(self._intake.calls, dict.fromkeys(live_context.strings(packed))))
        return sealed(packed, self._form.serde, calls, may_quote=bool(calls) or _may_quote(packed))

    def _metadata(self, metadata: Mapping[str, Any]) -> Any:
        packed = self._plain.pack(dict(metadata))
        if "$pairs" in packed:
            return self._seal(packed)
        return {k: v if k in _PLAIN_METADATA else self._seal(v) for k, v in packed.items()}

    def _store(self, wanted: list[int] | None, *events: Checkpointed | Wrote) -> None:
        intake = self._intake
        if self._is_input:
            self._mark_as_paid()
        for version in intake.new if self._source else ():
            assert self._source
            originals = self._source.by_id.get(intake.id_of(version) or "")
            originals = originals or self._source.quotable.by_text.get(intake.new[version].text)
            if originals and not self._source.messages[originals[-1]].erased:
                intake.edits[version] = self._source.messages[originals[-1]]
        live_context.store(self._session, self._batch, intake, wanted)
        spellings = (replace(s, value=self._seal(s.value)) for s in intake.spellings.values())
        self._batch.record(*intake.lists, *spellings, *events)

    def _mark_as_paid(self) -> None:
        new = self._intake.new
        new.update({version: as_copy(message) for version, message in new.items()})

    def _with_writes(self, versions: list[int], writes: Sequence[Wrote]) -> list[int]:
        return with_writes(versions, writes, self._thread, self._intake.id_of)

    def _input(self, value: Any, before: list[int]) -> Update:
        if isinstance(value, Mapping):
            return read_update(value.get(self._channel), self._intake, before)
        return read_update(getattr(value, self._channel, None), self._intake, before)

    def _before(self, step: Step, namespace: str) -> list[int]:
        """The conversation that a step's writes add to. Those of the first repeat the input."""
        checkpoint = step.checkpoint or self._thread.last_step(namespace).checkpoint
        if checkpoint and START in checkpoint.values:
            checkpoint = self._thread.step(namespace, checkpoint.parent).checkpoint
        return self._thread.versions(checkpoint.conversation) if checkpoint else []

    def _held(self, checkpoint: Mapping[str, Any], parent: Step) -> list[int]:
        """A `DeltaChannel` has no value but for a snapshot now and then: its writes are all."""
        value = checkpoint["channel_values"].get(self._channel)
        if value is None and parent.checkpoint and self._channel in checkpoint["channel_versions"]:
            before = self._thread.versions(parent.checkpoint.conversation)
            in_order = sorted(parent.updates, key=lambda wrote: (wrote.path, wrote.task))
            return self._with_writes(before, in_order)
        value = getattr(value, "value", value)
        return self._intake.take(value if isinstance(value, list) else ())

    def _kept(
        self, checkpoint: Mapping[str, Any], parent: Step, changed: Mapping[str, object]
    ) -> dict[str, int]:
        """The conversation is always restated, so that erasing old events leaves it whole."""
        if not (earlier := parent.checkpoint):
            return {}
        holders = earlier.kept | dict.fromkeys(earlier.values, parent.version)
        now, before = checkpoint["channel_versions"], earlier.frame.get("channel_versions", {})
        drafts = self._drafts(set(holders.values()), parent.version)
        holders = {name: version for name, version in holders.items() if version not in drafts}
        return {
            name: holders[name]
            for name, value in checkpoint["channel_values"].items()
            if name in holders and name in now and now[name] == before.get(name)
            if name not in changed and name != self._channel and value is not None
        }

    def _drafts(self, holders: set[int], since: int) -> set[int]:
        """Checkpoints that hold the text of a message newer than they are.

        They go whole when it is erased, so the state must no longer rest on them.
        """
        said = (message.text for message in self._intake.said_since(since) if not message.erased)
        if not (copies := [msgspec.json.encode(text)[1:-1] for text in said if is_quotable(text)]):
            return set()
        bodies = ((v, msgspec.json.encode(self._thread.checkpoints.get(v))) for v in holders)
        return {version for version, body in bodies if any(copy in body for copy in copies)}


def _may_quote(packed: Any) -> bool:
    if isinstance(packed, dict):
        keys = (key for key in packed if isinstance(key, str) and key not in _REFERENCES)
        return any(map(is_quotable, keys)) or any(map(_may_quote, packed.values()))
    if isinstance(packed, list | tuple):
        return any(map(_may_quote, packed))
    return isinstance(packed, str) and is_quotable(packed)
