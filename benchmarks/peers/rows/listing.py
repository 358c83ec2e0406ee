"""The first page of the catalog, in a large store against a small one."""

from contextlib import ExitStack

from benchmarks.peers import report
from benchmarks.peers.contenders.ledger import open_ledger
from benchmarks.peers.run import Run
from benchmarks.peers.timing import medians, milliseconds

ROUNDS, PAGE = 200, 50


async def newest(run: Run) -> None:
    counts = (1000, max(run.scaled(100_000), 2000))
    small, large = names = [f"{count:,} sessions" for count in counts]
    with ExitStack() as stack:
        ledgers = {name: stack.enter_context(open_ledger(run.file(name))) for name in names}
        for ledger, count in zip(ledgers.values(), counts, strict=True):
            for number in range(count):
                ledger.create(user=f"user-{number % 100}", title=f"Order {number}")
            ledger.sessions()  # The catalog catches up here, and not while it is timed.

        async def page(name: str) -> None:
            if len(ledgers[name].sessions(limit=PAGE)) != PAGE:
                raise RuntimeError(f"The first page of {name} is not full.")

        times = await medians(names, ROUNDS, lambda name, _: milliseconds(page(name)))
    report.figures(f"Newest {PAGE} sessions (median of {ROUNDS})", times)
    report.at_most(2, "the small store's time", times[large] / times[small])
