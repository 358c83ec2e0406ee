"""What the OpenAI Agents SDK asks of a session in a turn: read the context, then add four items."""

from contextlib import AsyncExitStack

from benchmarks.peers import report, workload
from benchmarks.peers.contenders import openai_agents
from benchmarks.peers.conversation import Contender, expect
from benchmarks.peers.run import Run
from benchmarks.peers.timing import medians, milliseconds

CONTENDERS: dict[str, Contender] = {
    "LedgerSession": openai_agents.ledger_session,
    "LedgerSession, new each turn": openai_agents.ledger_session_per_turn,
    "SQLiteSession": openai_agents.sqlite_session,
    "SQLAlchemySession": openai_agents.sqlalchemy_session,
}
# The history grows from 900 messages to 1,100, so the middle turn has 1,000.
EARLIER, ROUNDS = 225, 51


async def through_the_adapter(run: Run) -> None:
    turns = workload.batches(EARLIER + ROUNDS, 4)
    async with AsyncExitStack() as stack:
        opened = {
            name: await stack.enter_async_context(contender(run.file(name), "chat"))
            for name, contender in CONTENDERS.items()
        }
        for conversation in opened.values():
            for earlier in turns[:EARLIER]:
                await conversation.append(earlier)

        async def turn(name: str, number: int) -> None:
            await expect(4 * number, opened[name])
            await opened[name].append(turns[number])

        times = await medians(
            opened, ROUNDS, lambda name, number: milliseconds(turn(name, EARLIER + number))
        )
    report.figures(f"One turn at 1,000 messages (median of {ROUNDS})", times)
    report.speed(2, times, ["SQLiteSession"], ours="LedgerSession")
