"""Runs an agent in a process of its own, and kills it once its tool has begun."""

import multiprocessing
import signal
import time
from multiprocessing.connection import Connection
from pathlib import Path

from .store import Store

PATIENCE = 60
# A real tool takes time, in which a store that writes in the background can catch up.
GRACE = 0.5


def kill_during_tool(kind: type[Store], folder: Path) -> None:
    # SQLite's connections and the frameworks' threads do not survive a fork.
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    agent = context.Process(target=_run_agent, args=(kind, folder, sender))
    agent.start()
    sender.close()
    try:
        if not receiver.poll(PATIENCE):
            raise RuntimeError(f"The agent on {kind.title} never reached its tool.")
        receiver.recv()
        time.sleep(GRACE)
    finally:
        agent.kill()
        agent.join()
        receiver.close()
    if agent.exitcode != -signal.SIGKILL:
        raise RuntimeError(f"The agent on {kind.title} ended before it could be killed.")


def _run_agent(kind: type[Store], folder: Path, parent: Connection) -> None:
    def refund() -> str:
        parent.send("begun")
        time.sleep(PATIENCE)
        return "refunded"

    with kind(folder) as store:
        store.run_agent(refund)
