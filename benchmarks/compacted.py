"""Log rows that a request reads on a new handle, as a session's compacted history grows tenfold.

Cold is a ledger that has just been opened, and warm is one that has served that session before.
It counts and does not time, and a miss is no error:

    PYTHONPATH=tests python -m benchmarks.compacted
"""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.tenants import counting
from turnledger import ContextGuard, Ledger, Message

TARGET, TURNS = 1.5, 200


def send(**_: object) -> dict[str, Any]:
    content = [{"type": "text", "text": "Noted."}]
    return {"role": "assistant", "content": content, "stop_reason": "end_turn"}


def guarded_call(ledger: Ledger) -> None:
    session = ledger.resume("chat")
    session.append(Message.user("Where is my order?"))
    ContextGuard(window=100_000).call(session, send, format="anthropic", model="m", max_tokens=10)


OPERATIONS: dict[str, Callable[[Ledger], object]] = {
    "briefing": lambda ledger: ledger.briefing(user="alice"),
    "checkpoint": lambda ledger: ledger.resume("chat").checkpoint(goal="Refund order 17"),
    "compact": lambda ledger: ledger.resume("chat").compact(keep_turns=1),
    "guard.call": guarded_call,
}


def url_of(folder: Path) -> str:
    return f"sqlite:///{folder}/ledger.db"


def add_turns(ledger: Ledger, count: int) -> None:
    turn = Message.user("Refund order 17"), Message.assistant("Done")
    ledger.resume("chat").append(*turn * count)


def measure(folder: Path, turns: int) -> dict[tuple[str, str], int]:
    """Each operation gets a copy of the store, so that it is the first of its kind there."""
    with Ledger(url_of(folder / "seed")) as ledger:
        ledger.create("chat", user="alice")
        for _ in range(turns // 50):
            add_turns(ledger, 50)
            ledger.resume("chat").compact(keep_turns=1)
        add_turns(ledger, 5)
        ledger.project()
    found = {}
    for name, operation in OPERATIONS.items():
        shutil.copytree(folder / "seed", folder / name)
        with counting() as counts, Ledger(url_of(folder / name)) as ledger:
            for cache in ("cold", "warm"):
                counts.clear()
                operation(ledger)
                found[name, cache] = counts["rows"]
                add_turns(ledger, 5)
    return found


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        few, many = (measure(Path(folder, str(turns)), turns) for turns in (TURNS, TURNS * 10))
    print(f"| Operation | Cache | Rows at {TURNS} turns | At ten times | Ratio (target {TARGET}) |")
    print("|---|---|---|---|---|")
    for (name, cache), rows in few.items():
        ratio = many[name, cache] / rows
        verdict = "met" if ratio <= TARGET else "MISSED"
        print(f"| `{name}` | {cache} | {rows} | {many[name, cache]} | {ratio:.2f} {verdict} |")


if __name__ == "__main__":
    main()
