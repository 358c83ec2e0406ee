"""Search of a large store, with each ratio beside its target. A miss is not an error."""

import argparse
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from random import Random
from statistics import mean, quantiles
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

from benchmarks.peers import report
from benchmarks.search.corpus import ONE_USER, THEIR_MESSAGES, Question, question, with_stray_word
from benchmarks.search.stores import Stores, used_megabytes
from turnledger import Ledger
from turnledger_projections.search import inverted_index
from turnledger_projections.search.analyzer import query_phrases

HITS = 10
OURS, PLAIN, AMONG, ALONE = "Turnledger", "plain FTS5", "among the rest", "alone"
Search = Callable[[str], list[str]]


def build(stores: Stores, again: bool) -> None:
    stores.write_logs()
    seconds = {}
    for name, file, index in (
        (OURS, stores.views, stores.index),
        (PLAIN, stores.plain, stores.index_plainly),
    ):
        if again or not file.exists():
            started = perf_counter()
            index()
            seconds[name] = perf_counter() - started
    if seconds:
        report.figures("Building the index", seconds, "s")
    sizes = {OURS: used_megabytes(stores.views), PLAIN: used_megabytes(stores.plain)}
    report.figures("Its size", sizes, "MB")


def through(ledger: Ledger, user: str | None = None) -> Search:
    return lambda text: [hit.text for hit in ledger.search(text, user=user, limit=HITS)]


def plainly(database: sqlite3.Connection) -> Search:
    """It is given the terms that Turnledger uses, so it too is spared the stop words."""

    def search(text: str) -> list[str]:
        terms = " OR ".join(f'"{phrase}"' for phrase in query_phrases(text))
        best = "SELECT text FROM plain WHERE plain MATCH ? ORDER BY rank LIMIT ?"
        return [found for (found,) in database.execute(best, (terms, HITS))]

    return search


def race(
    title: str, searches: Mapping[str, Search], questions: Sequence[Question]
) -> dict[str, float]:
    """Print the times of each search, and return them by its name and `p50` or `p95`."""
    taken: dict[str, list[float]] = {name: [] for name in searches}
    found, random = dict.fromkeys(searches, 0.0), Random(0)
    for search in searches.values():
        search("warm up")
    for text, source in questions:
        for name in random.sample(list(searches), len(searches)):
            started = perf_counter()
            hits = searches[name](text)
            taken[name].append((perf_counter() - started) * 1000)
            found[name] += (source in hits) * 100 / len(questions)
    times = {
        f"{name}, p{share}": quantiles(taken[name], n=100, method="inclusive")[share - 1]
        for share in (50, 95)
        for name in searches
    }
    report.figures(title, times)
    report.figures(f"  The question's own message is in the first {HITS}", found, "%")
    return times


def compare(times: Mapping[str, float], ours: str, theirs: str, target: float) -> None:
    p50, p95 = (times[f"{ours}, p{share}"] / times[f"{theirs}, p{share}"] for share in (50, 95))
    report.at_most(target, f"the time, {ours} against {theirs}, at p95; {p50:.2f}x at p50", p95)


def pruning(title: str, search: Search, questions: Sequence[Question], messages: int) -> None:
    pruned = [search(text) for text, _ in questions]
    with patch.object(inverted_index, "ENOUGH_HOLDERS", messages * 1000):
        whole = [search(text) for text, _ in questions]
    pairs = [(some, every) for some, every in zip(pruned, whole, strict=True) if every]
    kept = {
        "the first hit": mean(some[0] == every[0] for some, every in pairs) * 100,
        f"the first {HITS}": mean(len({*some} & {*every}) / len(every) for some, every in pairs)
        * 100,
    }
    report.figures(title, kept, "%")


def measure(stores: Stores, messages: int, count: int) -> None:
    random, anyones, theirs = Random(2), list[str](), list[str]()
    chosen, size = set(random.sample(range(messages), count)), 0
    for number, (user, text) in enumerate(stores.texts()):
        size += len(text)
        anyones += [text] if number in chosen else []
        theirs += [text] if user == ONE_USER else []
    print(f"\n{messages:,} messages of {size / messages:,.0f} bytes, {count} questions")
    about_anyone = [question(random, text) for text in anyones]
    about_them = [question(random, text) for text in random.choices(theirs, k=count)]
    with (
        stores.whole() as whole,
        stores.alone() as alone,
        closing(sqlite3.connect(stores.plain)) as plain,
    ):
        times = race("Every message", {OURS: through(whole), PLAIN: plainly(plain)}, about_anyone)
        compare(times, OURS, PLAIN, 1)
        searches = {AMONG: through(whole, ONE_USER), ALONE: through(alone, ONE_USER)}
        compare(race(f"One user's {len(theirs):,}", searches, about_them), AMONG, ALONE, 3)
        same = "The same as when every term of a question brings candidates"
        pruning(same, through(whole), about_anyone, messages)
        astray = [with_stray_word(random, each, random.choice(anyones)) for each in about_anyone]
        pruning(
            "  If the question also has a word of another message", through(whole), astray, messages
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    parser.add_argument("--messages", type=int, default=1_000_000, metavar="N")
    parser.add_argument("--questions", type=int, default=300, metavar="N")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="build here, or reuse what is")
    parser.add_argument("--reindex", action="store_true", help="time the building of kept indexes")
    options = parser.parse_args()
    if not 2 <= options.questions <= THEIR_MESSAGES <= options.messages:
        parser.error(f"ask 2 to {THEIR_MESSAGES} questions, of at least {THEIR_MESSAGES} messages.")
    print(f"SQLite {sqlite3.sqlite_version}")
    with TemporaryDirectory() as scratch:
        stores = Stores(options.keep or Path(scratch), options.messages)
        build(stores, options.reindex)
        measure(stores, options.messages, options.questions)


if __name__ == "__main__":
    main()
