"""Builds a context from items in order, grouping each response with its outputs."""

from collections.abc import Callable
from functools import partial

from turnledger_infrastructure.formats.spelling import Json
from turnledger_infrastructure.transcripts.agents.content import runs_of, text_of
from turnledger_infrastructure.transcripts.codex import items
from turnledger_infrastructure.transcripts.codex.units import Item, Unit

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
