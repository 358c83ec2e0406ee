"""Whether a long history makes appending or resuming slower. The short one has its own store."""

from benchmarks.peers import report, workload
from benchmarks.peers.contenders.ledger import message, open_ledger
from benchmarks.peers.run import Run
from benchmarks.peers.timing import medians, milliseconds
from turnledger import Message

LIVE = 200


async def long_against_short(run: Run) -> None:
    said = [message(each) for each in workload.messages(1000)]
    with open_ledger(run.file("short")) as few, open_ledger(run.file("long")) as many:
        long = many.create("chat")
        for _ in range(run.scaled(100)):
            long.append(*said)
        events, rounds = long.version - 1, run.scaled(1000)

        async def append(name: str, number: int) -> float:
            session = long if name == "long" else few.create(history=said[:8])
            if name == "long":  # A commit comes just before each of the other's too.
                session.retitle(f"Round {number}")

            async def work() -> None:
                session.append(Message.user(said[3].text))

            return await milliseconds(work())

        times = await medians(["long", "short"], rounds, append)
        report.figures(f"Append at {events:,} events and at 10 (median of {rounds:,})", times)
        report.at_most(1.2, "the short history's time", times["long"] / times["short"])

        long.append(*said[:LIVE])
        long.compact(keep_turns=LIVE // 4)
        few.create("chat", history=said[:LIVE])

    async def resume(name: str, _: int) -> float:
        with open_ledger(run.file(name)) as ledger:

            async def work() -> None:
                if len(ledger.resume("chat").context()) < LIVE:
                    raise RuntimeError(f"The {name} session has lost messages.")

            return await milliseconds(work())

    rounds = run.scaled(100)
    times = await medians(["long", "short"], rounds, resume)
    report.figures(f"Cold resume of each, with {LIVE} live messages (median of {rounds})", times)
    report.at_most(3, "the short history's time", times["long"] / times["short"])
