"""Bytes on disk, once closed, for a conversation that was written a turn at a time."""

from pathlib import Path

from benchmarks.peers import lineup, report, workload
from benchmarks.peers.contenders.ledger import open_ledger
from benchmarks.peers.run import Run


def _megabytes(file: Path) -> float:
    parts = (file, file.with_name(f"{file.name}-wal"))
    return sum(part.stat().st_size for part in parts if part.exists()) / 10**6


async def on_disk(run: Run) -> None:
    turns = workload.batches(run.scaled(2500), 4)
    for name, contender in lineup.SQLITE.items():
        async with contender(run.file(name), "chat") as conversation:
            for turn in turns:
                await conversation.append(turn)
    sizes = {name: _megabytes(run.file(name)) for name in lineup.SQLITE}
    log = run.file("Turnledger")
    with open_ledger(log) as ledger:
        ledger.project()
    sizes["Turnledger's views"] = _megabytes(log.with_name(f"{log.name}.views"))
    sizes["the text alone"] = sum(len(s.text.encode()) for turn in turns for s in turn) / 10**6
    report.figures(f"Size of {4 * len(turns):,} messages", sizes, "MB")
    report.at_most(1.25, "SQLiteSession's size", sizes["Turnledger"] / sizes["SQLiteSession"])
