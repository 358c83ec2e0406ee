"""Builds a context from items in order, grouping each response with its outputs."""

from collections.abc import Callable
from functools import partial
from itertools import islice

from turnledger_infrastructure.formats.fields import Json
from turnledger_infrastructure.importers.agent_content import key_of, object_of, runs_of, text_of
from turnledger_infrastructure.importers.codex import items
from turnledger_infrastructure.importers.codex.items import Item, Unit

_FURTHEST_TWIN = 20


class Context:
    """`response` is the last one, until the user speaks again."""

    def __init__(self, units: list[Unit] | None = None) -> None:
        self.units = units or []
        self.response: Unit | None = None
        self._running = False
        self._open: dict[str, Unit] = {}
        # A prompt is written twice, in either order: as an item and as an event. These are the
        # ones whose twin has not come, since the model last spoke or a turn ended.
        self._lone_items: list[tuple[str, Unit]] = []
        self._lone_events: list[tuple[str, Unit]] = []

    def add(self, item: Item, value: Json, model: str | None = None) -> None:
        kind, call_id = items.kind_of(value), text_of(value.get("call_id"))
        if kind == "ghost_snapshot":
            return
        if items.is_prompt(value):
            self._add_prompt(item, value)
        elif kind in items.OUTPUTS:
            self._running = False
            if caller := self._open.pop(call_id, None):
                caller.outputs.append(item)
            else:
                self.units.append(Unit("stray", [item]))
        else:
            if not (self.response and self._running):
                self.response, self._running = Unit("response", [], model=model), True
                self.units.append(self.response)
                self._lone_items, self._lone_events = [], []
            self.response.items.append(item)
            if kind in items.CALLS:
                self._open[call_id] = self.response
                self.response.calls.append(item.likeness)

    def add_typed(self, item: Item, value: Json) -> None:
        """Take a `user_message` event, which is all there is of a prompt that has no item."""
        words = items.words_of(value)
        if _take_twin(self._lone_items, lambda whole: _holds(whole, words)):
            return
        if not items.is_injected(words) and (unit := self._prompt(item, value)):
            self._lone_events.append((words, unit))

    def keep(self, unit: Unit) -> None:
        self.units.append(unit)
        self._running = False

    def end_response(self) -> None:
        self._running = False

    def end_turn(self) -> None:
        self._running, self._lone_items, self._lone_events = False, [], []

    def _add_prompt(self, item: Item, value: Json) -> None:
        words = items.words_of(value)
        is_typed = "user" in items.roles_of(value)
        if is_typed and (twin := _take_twin(self._lone_events, partial(_holds, words))):
            # The event may have been imported already, so its key stands.
            twin.items = [item._replace(key=twin.items[0].key)]
            twin.runs = runs_of(items.roles_of(value))
            self.units.append(self.units.pop(_last_index(self.units, twin)))
        elif (unit := self._prompt(item, value)) and is_typed:
            self._lone_items.append((words, unit))

    def _prompt(self, item: Item, value: Json) -> Unit | None:
        unit = Unit("prompt", [item], runs_of(items.roles_of(value)))
        if not unit.runs:
            return None
        self.keep(unit)
        if unit.opens_a_turn:
            self.response = None
        return unit


def _take_twin(lone: list[tuple[str, Unit]], is_twin: Callable[[str], bool]) -> Unit | None:
    for index in reversed(range(len(lone))[-_FURTHEST_TWIN:]):
        if is_twin(lone[index][0]):
            return lone.pop(index)[1]
    return None


def _holds(whole: str, typed: str) -> bool:
    """An item may have more lines than the user typed, but "yes please" is no twin of "yes"."""
    return items.squeezed(typed) == items.squeezed(whole) or _lines(typed) in _lines(whole)


def _lines(text: str) -> str:
    return "\n".join(["", *filter(None, map(items.squeezed, text.splitlines())), ""])


def _last_index(units: list[Unit], unit: Unit) -> int:
    return next(index for index in range(len(units) - 1, -1, -1) if units[index] is unit)


def compacted(before: list[Unit], line: Item, payload: Json) -> Context:
    history = payload.get("replacement_history")
    if not isinstance(history, list):
        prompts = [unit for unit in before if unit.opens_a_turn]
        return Context([*prompts, Unit("summary", [line], before=before)])

    values = [object_of(value) for value in history]
    copies = [
        Item(key_of(line.key, at), line.place, items.likeness(value), at)
        for at, value in enumerate(values)
    ]
    summary_at = _summary_among(values, text_of(payload.get("message")))
    summary = Unit("summary", [line._replace(within=summary_at)], before=before)
    originals = _originals(before, [copy for copy in copies if copy.within != summary_at])
    after, kept = Context(), set[Unit]()
    for copy, value in zip(copies, values, strict=True):
        unit = summary if copy.within == summary_at else originals.get(copy.key)
        if unit is None and value:
            after.add(copy, value)
        elif unit and unit not in kept:
            kept.add(unit)
            after.keep(unit)
    return Context(after.units if summary in kept else [*after.units, summary])


def roll_back(units: list[Unit], turns: int) -> int:
    """Take the last turns out of `units`, and return how many of its first are as they were."""
    starts = (at for at in reversed(range(len(units))) if units[at].opens_a_turn)
    kept = cut = min(islice(starts, min(turns, len(units))), default=len(units))
    # A compaction goes with the turn that made it, and what it replaced comes back.
    while earlier := next((u.before for u in units[cut:] if u.before), None):
        if units[cut] not in earlier:
            break
        kept, cut = 0, earlier.index(units[cut])
        units[:] = earlier
    del units[cut:]
    return kept


def _summary_among(values: list[Json], message: str) -> int | None:
    said = items.squeezed(message)
    for at in range(len(values) - 1, -1, -1):
        words = items.words_of(values[at])
        if items.kind_of(values[at]) in items.COMPACTIONS:
            return at
        if words.startswith(items.SUMMARY_OPENING) or (said and said in items.squeezed(words)):
            return at
    return None


def _originals(before: list[Unit], copies: list[Item]) -> dict[str, Unit]:
    """The unit that each copy was made from. Of several alike, a compaction keeps the latest."""
    copied = {copy.likeness for copy in copies}
    alike: dict[str, list[Unit]] = {}
    for unit in before:
        # A response is kept whole or not at all, so words kept without their calls are stored anew.
        if unit.kind != "summary" and copied.issuperset(unit.calls):
            for item in (*unit.items, *unit.outputs):
                alike.setdefault(item.likeness, []).append(unit)
    return {c.key: alike[c.likeness].pop() for c in reversed(copies) if alike.get(c.likeness)}
