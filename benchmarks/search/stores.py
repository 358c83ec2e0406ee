"""The files that are searched: the whole ledger, one user's part of it alone, and plain FTS5."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

from benchmarks.search.corpus import ONE_USER, Visit, visits
from turnledger import Ledger, Message

_BATCH = 500  # As many as a view takes in one transaction.


class Stores:
    def __init__(self, folder: Path, messages: int) -> None:
        self._folder, self._messages = folder / str(messages), messages
        self._folder.mkdir(parents=True, exist_ok=True)
        self.views, self.plain = self._folder / "views.db", self._folder / "plain.db"
        self._texts, self._done = self._folder / "texts.txt", self._folder / "done"

    def whole(self) -> Ledger:
        return Ledger(f"sqlite:///{self._folder}/whole.db", views=f"sqlite:///{self.views}")

    def alone(self) -> Ledger:
        return Ledger(f"sqlite:///{self._folder}/alone.db")

    def texts(self) -> Iterator[tuple[str, str]]:
        """Each message's user and text, in the log's order."""
        with self._texts.open() as lines:
            for line in lines:
                user, _, text = line.rstrip("\n").partition(" ")
                yield user, text

    def write_logs(self) -> None:
        """Unless an earlier run has finished them."""
        if self._done.exists():
            return
        for name in ("whole.db", "alone.db", "views.db", "plain.db"):
            _delete(self._folder / name)
        with self.whole() as whole, self.alone() as alone, self._texts.open("w") as lines:
            for visit in visits(self._messages):
                for ledger in (whole, alone) if visit.user == ONE_USER else (whole,):
                    _append(ledger, visit)
                lines.writelines(f"{visit.user} {text}\n" for text in visit.texts)
        self._done.touch()

    def index(self) -> None:
        _delete(self.views)
        with self.whole() as ledger:
            ledger.rebuild("memory")

    def index_plainly(self) -> None:
        """With the views' page size and durability, then merged, which is FTS5 at its fastest."""
        # Under another name until it is whole, or a run that was stopped would leave part to keep.
        building = self._folder / "building.db"
        _delete(self.plain)
        _delete(building)
        rows = ((text,) for _, text in self.texts())
        with closing(sqlite3.connect(building)) as database:
            for pragma in ("page_size = 8192", "journal_mode = WAL", "synchronous = NORMAL"):
                database.execute(f"PRAGMA {pragma}")
            database.execute("CREATE VIRTUAL TABLE plain USING fts5(text, tokenize = porter)")
            while batch := list(islice(rows, _BATCH)):
                with database:
                    database.executemany("INSERT INTO plain VALUES (?)", batch)
            with database:
                database.execute("INSERT INTO plain (plain) VALUES ('optimize')")
        building.rename(self.plain)


def used_megabytes(path: Path) -> float:
    """Without free pages, of which merging leaves many."""
    used = "SELECT (page_count - freelist_count) * page_size"
    with closing(sqlite3.connect(path)) as database:
        pragmas = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        return float(database.execute(f"{used} FROM {pragmas}").fetchone()[0]) / 1e6


def _append(ledger: Ledger, visit: Visit) -> None:
    theirs = ledger.for_user(visit.user)
    said = (say(text) for say, text in zip(cycle([Message.user, Message.assistant]), visit.texts))
    theirs.session(visit.session_id, create=True).append(*said)


def _delete(database: Path) -> None:
    for file in database.parent.glob(f"{database.name}*"):
        file.unlink()
