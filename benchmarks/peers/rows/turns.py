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


NEW_HANDLES: dict[str, Contender] = {
    "LedgerSession": openai_agents.ledger_session_per_turn,
    "SQLiteSession": openai_agents.sqlite_session_per_turn,
}


async def on_a_new_handle(run: Run) -> None:
    for messages, target in ((20, 1), (1000, 2.5)):
        times = await _first_turns(run, messages)
        report.figures(f"Read and append twice, on a new handle, at {messages:,} messages", times)
        report.speed(target, times, ["SQLiteSession"], ours="LedgerSession")


async def _first_turns(run: Run, messages: int) -> dict[str, float]:
    """Each round has a session of its own, so that all are timed at the same length.

    The process has served that session once before, as a web service has.
    """
    *earlier, previous, timed = workload.batches(messages // 4 + 1, 4)
    history, rounds = [said for batch in earlier for said in batch], 21
    async with AsyncExitStack() as stack:
        opened = {}
        for name, contender in NEW_HANDLES.items():
            for number in range(rounds):
                place = run.file(f"{name} {messages} {number}")
                chat = await stack.enter_async_context(contender(place, "chat"))
                await chat.append(history)
                await expect(len(history), chat)
                await chat.append(previous)
                opened[name, number] = chat

        async def turn(name: str, number: int) -> None:
            chat = opened[name, number]
            await expect(messages, chat)
            await chat.append(timed[:1])
            await chat.append(timed[1:])

        return await medians(NEW_HANDLES, rounds, lambda *which: milliseconds(turn(*which)))
