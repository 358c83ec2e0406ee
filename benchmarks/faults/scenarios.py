"""Each fault, and the one check that turns what a store did into words."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from . import damage
from .killing import kill_during_tool
from .store import DATABASE, Fault, NotOffered, Store

# One lower-case word with no suffix to stem, so that a search index holds the same bytes.
SECRET = "zqxvortblik"
CONVERSATION = ["Hello", "Good morning", f"My password is {SECRET}", "Noted", "Pay 10", "Paid 10"]


class Outcome(NamedTuple):
    text: str
    is_safe: bool


def kill(kind: type[Store], folder: Path) -> Outcome:
    kill_during_tool(kind, folder)
    reruns: list[str] = []

    def refund() -> str:
        reruns.append("refunded")
        return "refunded"

    with kind(folder) as store:
        is_recorded = "refund" in store.recorded_calls()
        is_held = _refuses(lambda: store.resume_agent(refund))
    record = "call kept" if is_recorded else "call not kept"
    sequel = "rerun" if reruns else "held" if is_held else "goes on"
    return Outcome(f"{record}, {sequel}", is_recorded and not reruns)


def two_writers(kind: type[Store], folder: Path) -> Outcome:
    first, second = "The first reply", "The second reply"
    refusals: list[bool] = []

    def write_first() -> None:
        with kind(folder) as store:
            refusals.append(_refuses(lambda: store.reply(lambda: first)))

    def compose_second() -> str:
        # In the caller's thread, LangGraph would take the other writer for a subgraph.
        with ThreadPoolExecutor() as pool:
            pool.submit(write_first).result()
        return second

    _write(kind, folder, CONVERSATION[:1])
    with kind(folder) as store:
        is_refused = _refuses(lambda: store.reply(compose_second))
    with kind(folder) as store:
        replies, past = store.read()[1:], store.past_views()
    # A turn refuses the writer that starts later, and a version check the one that ends later.
    if (replies, is_refused, refusals) in (([first], True, [False]), ([second], False, [True])):
        return Outcome("second refused", True)
    if replies == [first, second] and not is_refused:
        return Outcome("both appended", False)
    if replies == [second] and not is_refused:
        is_kept = any(first in view for view in past)
        return Outcome("first left in history" if is_kept else "first lost", False)
    raise RuntimeError(f"Two writers left {replies} in {kind.title}, which has no wording here.")


def retry(kind: type[Store], folder: Path) -> Outcome:
    _write(kind, folder, CONVERSATION)
    with kind(folder) as store:
        is_refused = _refuses(lambda: store.append(len(CONVERSATION) - 1, CONVERSATION[-1]))
    with kind(folder) as store:
        copies = store.read().count(CONVERSATION[-1])
    stored = {0: "lost", 1: "stored once", 2: "stored twice"}[copies]
    return Outcome(f"{stored}, retry refused" if is_refused else stored, copies == 1)


def changed_byte(kind: type[Store], folder: Path) -> Outcome:
    def change(folder: Path, encrypted: bool) -> Outcome:
        added = _write(kind, folder, CONVERSATION, encrypted=encrypted)
        damage.change_byte(folder / DATABASE, added[-1], CONVERSATION[-1])
        return _read_damaged(kind(folder, encrypted=encrypted))

    plain = change(folder / "plain", encrypted=False)
    if not kind.can_encrypt:
        return plain
    encrypted = change(folder / "encrypted", encrypted=True)
    return Outcome(f"{plain.text}; if encrypted, {encrypted.text}", encrypted.is_safe)


def deleted_row(kind: type[Store], folder: Path) -> Outcome:
    def delete(folder: Path, number: int) -> Outcome:
        added = _write(kind, folder, CONVERSATION)
        damage.delete(folder / DATABASE, added[number])
        return _read_damaged(kind(folder))

    middle, last = delete(folder / "middle", 2), delete(folder / "last", -1)
    if middle == last:
        return middle
    return Outcome(f"{middle.text}; if last, {last.text}", middle.is_safe and last.is_safe)


def compaction(kind: type[Store], folder: Path) -> Outcome:
    _write(kind, folder, CONVERSATION)
    with kind(folder) as store:
        store.compact("They talked.")
    with kind(folder) as store:
        now, past = store.read(), store.past_views()
    if CONVERSATION[1] in now or not any("They talked." in text for text in now):
        raise RuntimeError(f"{kind.title} did not compact: it reads {now}.")
    if CONVERSATION in past:
        return Outcome("replayed", True)
    return Outcome("not replayed" if _holds_secret(folder) else "discarded", False)


def erasure(kind: type[Store], folder: Path) -> Outcome:
    with kind(folder) as store:
        # Written through the handle that erases, as in a service that stays up.
        for number, text in enumerate(CONVERSATION):
            store.append(number, text)
        if not _holds_secret(folder):
            raise RuntimeError(f"A byte search of {kind.title} misses text that is there.")
        try:
            store.erase()
        except NotOffered:
            return Outcome("no delete", False)
        remains_while_open = _holds_secret(folder)
    if _holds_secret(folder):
        return Outcome("still in the files", False)
    return Outcome("gone after close", False) if remains_while_open else Outcome("gone", True)


SCENARIOS: dict[Fault, Callable[[type[Store], Path], Outcome]] = {
    Fault.KILL: kill,
    Fault.TWO_WRITERS: two_writers,
    Fault.RETRY: retry,
    Fault.CHANGED_BYTE: changed_byte,
    Fault.DELETED_ROW: deleted_row,
    Fault.COMPACTION: compaction,
    Fault.ERASURE: erasure,
}


def _write(
    kind: type[Store], folder: Path, texts: list[str], *, encrypted: bool = False
) -> list[set[damage.Row]]:
    """Stores the messages, checks that they read back, and gives the rows that each one added."""
    folder.mkdir(exist_ok=True)
    added: list[set[damage.Row]] = []
    for number, text in enumerate(texts):
        with kind(folder, encrypted=encrypted) as store:
            store.append(number, text)
        added.append(damage.rows(folder / DATABASE).difference(*added))
    with kind(folder, encrypted=encrypted) as store:
        if store.read() != texts or not all(added):
            raise RuntimeError(f"{kind.title} did not store the conversation.")
    return added


def _read_damaged(store: Store) -> Outcome:
    served: list[str] = []

    def read() -> None:
        with store:
            served.extend(store.read())

    if _refuses(read):
        return Outcome("refused", True)
    if served == CONVERSATION:
        return Outcome("nothing lost", True)
    return Outcome("skipped" if len(served) < len(CONVERSATION) else "served", False)


def _refuses(action: Callable[[], None]) -> bool:
    try:
        action()
    except Exception as error:
        # Shown, so that a mistake in this harness cannot pass for a store's refusal.
        print(f"    {type(error).__name__}: {str(error)[:100]!r}", file=sys.stderr)
        return True
    return False


def _holds_secret(folder: Path) -> bool:
    return any(SECRET.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())
