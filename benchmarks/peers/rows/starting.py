"""A whole command, in a new process, against only importing the OpenAI Agents SDK."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.peers import report
from benchmarks.peers.contenders.ledger import open_ledger
from benchmarks.peers.run import Run
from benchmarks.peers.timing import medians, milliseconds


async def start_up(run: Run) -> None:
    file, rounds = run.file("Turnledger"), run.scaled(11)
    with open_ledger(file) as ledger:
        for number in range(20):
            ledger.create(title=f"Order {number}")
    program = str(Path(sys.executable).with_name("turnledger"))
    commands = {
        "turnledger list": [program, "--store", f"sqlite:///{file}", "list"],
        "import agents": [sys.executable, "-c", "import agents"],
    }
    # Both sides start from cached bytecode, as after an install, even in a read-only checkout.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    environment["PYTHONPYCACHEPREFIX"] = str(file.with_name("bytecode"))

    async def start(name: str) -> None:
        subprocess.run(commands[name], check=True, capture_output=True, env=environment)

    for name in commands:  # The first start compiles bytecode and builds the views.
        await start(name)
    times = await medians(commands, rounds, lambda name, _: milliseconds(start(name)))
    report.figures(f"Start-up (median of {rounds})", times)
    report.at_most(1 / 3, "the import's time", times["turnledger list"] / times["import agents"])
