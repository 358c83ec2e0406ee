"""How much of a question's evidence is in the first 10 hits? Mean recall, beside plain FTS5."""

import argparse
import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from uuid import uuid4

from benchmarks.recall import sets
from benchmarks.recall.sets import Chat
from turnledger import Embedder, Ledger, LedgerError, MiniLM

HITS = 10
SETS = {"BEAM": sets.beam, "REALTALK": sets.realtalk, "LoCoMo": sets.locomo}
SOURCES = {
    "BEAM": "https://github.com/mohammadtavakoli78/BEAM",
    "REALTALK": "https://github.com/danny911kr/REALTALK",
    "LoCoMo": "https://github.com/snap-research/locomo",
}

# The ids of the messages that each of a chat's questions finds.
Found = list[set[str]]


def plainly(chat: Chat) -> Found:
    """One table for the chat, with each speaker's name in the text. Any word may match."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE VIRTUAL TABLE t USING fts5(id UNINDEXED, text, tokenize = porter)")
        rows = [(id, f"{m.name or ''} {m.text}") for s in chat.sessions for id, m in s.items()]
        database.executemany("INSERT INTO t VALUES (?, ?)", rows)
        best = f"SELECT id FROM t WHERE t MATCH ? ORDER BY rank LIMIT {HITS}"
        words = (re.findall(r"\w+", question.text) for question in chat.questions)
        queries = (" OR ".join(f'"{word}"' for word in some) for some in words)
        return [{id for (id,) in database.execute(best, (query,))} for query in queries]


def through(ledger: Ledger, chat: Chat) -> Found:
    theirs, ids = ledger.for_user(chat.name), dict[tuple[str, int], str]()
    for messages in chat.sessions:
        session = theirs.create()
        session.append(*messages.values())
        stored = ((session.id, message.version) for message in session.history())
        ids.update(zip(stored, messages, strict=True))
    # Search would go on by words alone, and the figure would not be the one that was asked for.
    if failed := [view for view in ledger.project() if view.error]:
        ledger.rebuild(failed[0].name)
    hits = (theirs.search(question.text, limit=HITS) for question in chat.questions)
    return [{ids[hit.session_id, hit.version] for hit in some} for some in hits]


def recalls(chats: Sequence[Chat], search: Callable[[Chat], Found]) -> dict[str, list[float]]:
    """Of all, of each chat and of each category. A question with no evidence is left out."""
    groups = defaultdict[str, list[float]](list)
    for chat in chats:
        known = {id for session in chat.sessions for id in session}
        for question, found in zip(chat.questions, search(chat), strict=True):
            if evidence := question.evidence & known:
                for group in ("all", chat.name, question.category):
                    groups[group].append(len(evidence & found) / len(evidence))
    return groups


def measure(name: str, chats: Sequence[Chat], url: str, embedder: Embedder | None) -> None:
    def ours(embedder: Embedder | None) -> dict[str, list[float]]:
        with Ledger(url, tenant=f"recall-{uuid4().hex}", embedder=embedder) as ledger:
            return recalls(chats, lambda chat: through(ledger, chat))

    # The embedder goes first, as it would otherwise also be given the other tenant's copy.
    hybrid = {"with meaning": ours(embedder)} if embedder else {}
    columns = {"plain FTS5": recalls(chats, plainly), "by words": ours(None), **hybrid}
    print(f"\n{name:<26}", *(f"{title:>12}" for title in ("questions", *columns)))
    for group, found in sorted(columns["by words"].items()):
        figures = (f"{mean(column[group]):12.1%}" for column in columns.values())
        print(f"{group:<26} {len(found):12}", *figures, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recall", description=__doc__)
    for name in SETS:
        parser.add_argument(f"--{name.lower()}", metavar="FOLDER", help=f"where {name} is")
    parser.add_argument("--held-out", action="store_true", help="the chats not used for tuning")
    parser.add_argument("--store", metavar="URL", help="an empty store; by default, SQLite")
    parser.add_argument("--hybrid", action="store_true", help="also with all-MiniLM-L6-v2")
    parser.add_argument("--model", metavar="FOLDER", help="its files, if not from the hub")
    options, measured = parser.parse_args(), False
    try:
        hybrid = options.hybrid or options.model
        embedder = MiniLM(folder=options.model, threads=1) if hybrid else None
        for name, read in SETS.items():
            place = getattr(options, name.lower())
            if not (chats := list(read(Path(place), options.held_out)) if place else []):
                why = f"none of its chats is in {place}" if place else "no folder was given"
                source, path = SOURCES[name], f"../{name}"
                print(f"\nSkipped {name}: {why}. To measure it:\n  git clone {source} {path}")
                print(f"  make recall {name.upper()}={path}    # or --{name.lower()} {path}")
                continue
            measured = True
            with TemporaryDirectory() as folder:
                measure(name, chats, options.store or f"sqlite:///{folder}/recall.db", embedder)
    except LedgerError as error:
        raise SystemExit(str(error)) from None
    if not measured:
        raise SystemExit("No set was found, so nothing was measured.")


if __name__ == "__main__":
    main()
