"""Time per event and peak memory of verify, rebuild and copy, on a log and on a tenth of it."""

import argparse
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.million.measuring import Cost, apart, cost_of
from benchmarks.million.operations import OPERATIONS, Job
from benchmarks.million.traffic import fill
from benchmarks.peers.databases import Skipped, postgres_database

DEFAULT = ["verify", "rebuild", "copy"]
MOST_BYTES = 300 * 10**6


@contextmanager
def empty_store(kind: str, folder: Path) -> Iterator[str]:
    if kind == "postgres":
        with postgres_database() as url:
            yield url
    else:
        yield f"{kind}:///{folder}/log"


@contextmanager
def filled_store(kind: str, events: int, home: Path) -> Iterator[str]:
    folder = home / f"{kind}-{events}"
    if not (built := folder / "built").exists():
        shutil.rmtree(folder, ignore_errors=True)  # An earlier run may have been stopped.
        folder.mkdir()
    with empty_store(kind, folder) as url:
        if not built.exists():
            print(f"Writing {events:,} events", flush=True)
            apart(fill, url, events)
            built.touch()
        yield url


def measure(operation: str, kind: str, source: str, home: Path) -> Cost:
    with TemporaryDirectory(dir=home) as scratch, empty_store(kind, Path(scratch)) as spare:
        return apart(cost_of, partial(OPERATIONS[operation], Job(source, spare, Path(scratch))))


def report(operation: str, small: Cost, large: Cost) -> None:
    print(f"\n{operation}")
    for cost in (small, large):
        print(
            f"  {cost.events:>9,} events {cost.seconds:7.1f} s"
            f" {cost.seconds / cost.events * 1e6:6.0f} µs each"
            f" ({cost.cpu_seconds / cost.events * 1e6:.0f} of CPU)"
            f" {cost.peak_bytes / 1e6:5.0f} MB at peak"
        )
    growth = large.events / small.events
    print(
        f"  time per event: ratio {large.seconds / small.seconds / growth:.2f}"
        f" ({large.cpu_seconds / small.cpu_seconds / growth:.2f} of CPU), where 1 is linear;"
        f" memory: {'under' if large.peak_bytes < MOST_BYTES else 'OVER'} {MOST_BYTES // 10**6} MB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.million", description=__doc__)
    choices = ", ".join(OPERATIONS)
    parser.add_argument("operations", nargs="*", help=f"of {choices}; by default the first three")
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--store", choices=["sqlite", "jsonl", "postgres"], default="sqlite")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the logs, and reuse them")
    options = parser.parse_args()
    if unknown := [name for name in options.operations if name not in OPERATIONS]:
        parser.error(f"there is no operation {unknown[0]}. Choose from {choices}.")
    if options.events < 10:
        parser.error("--events is at least 10.")
    if options.keep and options.store == "postgres":
        parser.error("--keep is for the stores that are files.")
    with ExitStack() as stack:
        home = Path(options.keep or stack.enter_context(TemporaryDirectory())).resolve()
        home.mkdir(parents=True, exist_ok=True)
        try:
            sources = [
                stack.enter_context(filled_store(options.store, events, home))
                for events in (options.events // 10, options.events)
            ]
        except Skipped as reason:
            parser.error(f"{reason}.")
        for name in options.operations or DEFAULT:
            report(name, *(measure(name, options.store, source, home) for source in sources))


if __name__ == "__main__":
    main()
