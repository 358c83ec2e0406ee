import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from support.manual import TUTORIAL, blocks

MEANT_TO_FAIL = ['CRASH=1 python agent.py "Refund order 18"', 'python agent.py "Hello?"']


def commands(transcript):
    """Each command of a console block, with the output that is shown for it."""
    return [tuple(part.split("\n", 1)) for part in re.split(r"^\$ ", transcript, flags=re.M)[1:]]


def matches(shown, printed):
    """`…` stands for anything, with its padding, and alone on a line for any number of lines."""
    pattern = ""
    for line in shown.splitlines():
        fixed = map(re.escape, re.split("…(?:  +)?", line))
        pattern += r"(?:.*\n)*" if line == "…" else ".*".join(fixed) + r"\n"
    return re.fullmatch(pattern, printed) is not None


@pytest.mark.long
def test_the_tutorial_does_what_it_shows(monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("COLUMNS", "120")
    failed = []
    for language, text in blocks(TUTORIAL):
        if language == "python":
            Path(re.match(r"# (\w+\.py)\n", text)[1]).write_text(text, encoding="utf-8")
        for command, shown in commands(text) if language == "console" else ():
            if setting := re.fullmatch(r"export (\w+)=(\S+)", command):
                monkeypatch.setenv(*setting.groups())
                continue
            ran = subprocess.run(
                command,
                shell=True,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                timeout=60,
            )
            assert shown.strip() != "…", f"Any output would do for: {command}"
            assert matches(shown, ran.stdout), f"$ {command}\n{ran.stdout}"
            if ran.returncode:
                failed.append(command)

    assert failed == MEANT_TO_FAIL
    assert len(Path("bank.txt").read_text().splitlines()) == 2  # No order was refunded twice.
