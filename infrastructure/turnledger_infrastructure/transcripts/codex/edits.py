"""What a compaction or a rollback leaves of a context."""

from itertools import islice

from turnledger_infrastructure.formats.spelling import Json
from turnledger_infrastructure.transcripts.agents.content import object_of, text_of
from turnledger_infrastructure.transcripts.agents.recording import key_of
from turnledger_infrastructure.transcripts.codex import items
from turnledger_infrastructure.transcripts.codex.context import Context
from turnledger_infrastructure.transcripts.codex.units import Item, Unit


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
