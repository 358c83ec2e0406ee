"""Turnledger beside its peers, with each ratio beside its target. A miss is not an error."""

import argparse
import asyncio
import gc
import os
import platform
import sqlite3
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.peers.databases import Skipped
from benchmarks.peers.rows import (
    appending,
    history,
    listing,
    resuming,
    size,
    starting,
    turns,
    writers,
)
from benchmarks.peers.run import Run

ROWS = {
    "append": appending.singly,
    "batch": appending.in_batches,
    "resume": resuming.cold,
    "turn": turns.through_the_adapter,
    "handle": turns.on_a_new_handle,
    "size": size.on_disk,
    "start": starting.start_up,
    "postgres": appending.on_postgres,
    "writers": writers.together,
    "history": history.long_against_short,
    "list": listing.newest,
}
PACKAGES = ("openai-agents", "langgraph", "eventsourcing")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}; by default all")
    parser.add_argument("--scale", type=float, default=1, help="0.1 does about a tenth of the work")
    options = parser.parse_args()
    if unknown := [row for row in options.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]}. Choose from {', '.join(ROWS)}.")
    os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING_V2": "false"}
    print(
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, "
        f"{platform.machine()}, {os.cpu_count()} cores"
    )
    print(", ".join(f"{package} {version(package)}" for package in PACKAGES))
    # No real process imports all these frameworks, so no contender should pay to scan them.
    gc.freeze()
    for row in options.rows or ROWS:
        with TemporaryDirectory() as folder:
            try:
                asyncio.run(ROWS[row](Run(Path(folder), options.scale)))
            except Skipped as reason:
                print(f"\nSkipped {row}: {reason}.")


if __name__ == "__main__":
    main()
