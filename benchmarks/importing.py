"""Does importing a folder of agents' files take linear time and little memory? From one run.

Each import is the `turnledger import` command in a process of its own.
"""

import argparse
import json
import multiprocessing
import os
import platform
import resource
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from itertools import count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from turnledger import cli

MB = 10**6
TURNS_IN_A_CONTEXT = 60
TIME = "2026-03-01T14:00:00.000Z"
CORPUS = " ".join(
    f"word{n:x}" + "\n" * (n % 9 == 0) for n in Random(0).choices(range(9999), k=20_000)
)

Line = dict[str, Any]


def text(random: Random, typical: int) -> str:
    start = random.randrange(len(CORPUS) // 2)
    return CORPUS[start : start + 1 + int(random.expovariate(1 / typical))]


def claude_code(id: str, random: Random) -> Iterator[Line]:
    """Turns with split responses, parallel calls, progress lines and compactions, without end."""
    numbers = count()

    def line(type: str, parent: Line | None, **fields: Any) -> Line:
        links = {"uuid": f"{id}-{next(numbers)}", "parentUuid": parent and parent["uuid"]}
        return {"type": type, **links, "sessionId": id, "cwd": "/app", "timestamp": TIME, **fields}

    def reply(parent: Line, name: str, block: Line) -> Line:
        usage = {"input_tokens": 9, "output_tokens": 80, "cache_read_input_tokens": 20_000}
        message = {"id": name, "model": "claude", "content": [block], "usage": usage}
        return line("assistant", parent, message=message)

    tip = None
    for turn in count(1):
        yield (tip := line("user", tip, message={"content": text(random, 300)}))
        thinking = {"type": "thinking", "thinking": text(random, 600), "signature": "s" * 400}
        yield (tip := reply(tip, f"msg_{turn}", thinking))
        calls = {}
        for call in (f"toolu_{turn}_{nth}" for nth in range(3)):
            use = {"type": "tool_use", "id": call, "name": "Read", "input": {"path": call}}
            yield (tip := reply(tip, f"msg_{turn}", use))
            calls[call] = tip
        for call, made in calls.items():
            output = text(random, 3000)
            result = {"type": "tool_result", "tool_use_id": call, "content": output}
            yield line("progress", made, data={"type": "hook_progress"})
            yield (tip := line("user", made, message={"content": [result]}, toolUseResult=output))
        yield (tip := reply(tip, f"end_{turn}", {"type": "text", "text": text(random, 800)}))
        if turn % TURNS_IN_A_CONTEXT == 0:
            old = tip["uuid"]
            yield (tip := line("system", None, subtype="compact_boundary", logicalParentUuid=old))
            summary = {"content": text(random, 5000)}
            yield (tip := line("user", tip, message=summary, isCompactSummary=True))


def codex(id: str, random: Random) -> Iterator[Line]:
    def line(kind: str, **payload: Any) -> Line:
        return {"timestamp": TIME, "type": kind, "payload": payload}

    def said(role: str, words: str) -> Line:
        return {"type": "message", "role": role, "content": [{"type": "text", "text": words}]}

    yield line("session_meta", id=id, cwd="/app")
    for turn in count(1):
        prompt, answer = text(random, 300), text(random, 800)
        yield line("response_item", **said("user", prompt))
        yield line("event_msg", type="user_message", message=prompt)
        for call in (f"call_{turn}_{nth}" for nth in range(3)):
            output = text(random, 3000)
            yield line("response_item", type="reasoning", summary=[], encrypted_content="e" * 1200)
            yield line(
                "response_item", type="function_call", call_id=call, name="sh", arguments="{}"
            )
            yield line("event_msg", type="exec_command_end", call_id=call, stdout=output)
            yield line("response_item", type="function_call_output", call_id=call, output=output)
        yield line("event_msg", type="agent_message", message=answer)
        yield line("response_item", **said("assistant", answer))
        if turn % TURNS_IN_A_CONTEXT == 0:
            history = [
                said("user", prompt),
                {"type": "compaction", "encrypted_content": "e" * 9000},
            ]
            yield line("compacted", message="", replacement_history=history)


def generate(folder: Path, size: int, largest: int) -> None:
    """One file of each agent has the `largest` size, and the rest have up to 4 MB, or that."""
    folder.mkdir()
    random = Random(size)
    for number in count():
        wanted = min(largest if number < 2 else random.randrange(MB // 20, 4 * MB), largest, size)
        id, lines = f"session-{number:05}", codex if number % 3 == 1 else claude_code
        with (folder / f"{id}.jsonl").open("w") as file:
            for line in lines(id, random):
                written = file.write(json.dumps(line) + "\n")
                size, wanted = size - written, wanted - written
                if wanted <= 0:
                    break
        if size <= 0:
            return


def command(store: Path, folder: Path) -> tuple[float, float]:
    """The seconds and the peak megabytes of one import. Loading the program is not timed."""
    sys.argv = ["turnledger", "--store", f"sqlite:///{store}", "import", str(folder), "--json"]
    started = perf_counter()
    with Path(os.devnull).open("w") as quiet, redirect_stdout(quiet), redirect_stderr(quiet):
        try:
            cli.main()
        except SystemExit as ended:
            if ended.code:
                raise RuntimeError(f"Importing {folder} failed.") from None
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return perf_counter() - started, peak * (1 if sys.platform == "darwin" else 1024) / MB


def run(store: Path, folder: Path) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(command, store, folder).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="the folder's size")
    parser.add_argument("--largest", type=int, help="its largest files' size; by default a tenth")
    options = parser.parse_args()
    size = options.megabytes * MB
    largest = options.largest * MB if options.largest else size // 10
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    with TemporaryDirectory() as name:
        scratch = Path(name)
        for folder, share in (("quarter", 4), ("whole", 1)):
            generate(scratch / folder, size // share, largest // share)
        quarter, _ = run(scratch / "quarter.db", scratch / "quarter")
        whole, peak = run(scratch / "whole.db", scratch / "whole")
        again, _ = run(scratch / "whole.db", scratch / "whole")
    print(f"{size // MB} MB: {whole:.1f} s, {size / MB / whole:.1f} MB/s, peak {peak:.0f} MB")
    print(f"Time for a byte, against a quarter of the size: ratio {whole / 4 / quarter:.2f}")
    print(f"A second import: {again:.2f} s, ratio {again / whole:.3f}")


if __name__ == "__main__":
    main()
