"""A child can load whatever another thread was loading for the ledger at the fork."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, sys, threading, time
from importlib.machinery import SourceFileLoader
import turnledger
{prepare}
inside, run, parent = threading.Event(), SourceFileLoader.exec_module, os.getpid()

def slowly(loader, module):
    if os.getpid() == parent and not inside.is_set():
        inside.set()
        time.sleep({seconds})
    run(loader, module)

def use():
    {use}

SourceFileLoader.exec_module = slowly
threading.Thread(target=use, daemon=True).start()
assert inside.wait(100)
if not os.fork():
    signal.alarm(100)
    use()
    os._exit(0)
os._exit(bool(os.wait()[1]))
"""
OPEN = "ledger = turnledger.Ledger('memory://')"


def survives(prepare, use, folder, seconds=0.2):
    program = PROGRAM.format(prepare=prepare, use=use, seconds=seconds)
    return subprocess.run([sys.executable, "-c", program], cwd=folder, check=False).returncode == 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("prepare", "use"),
    [
        ("", "turnledger.Message"),
        ("turnledger.Message", "turnledger.Message.parse('anthropic', [])"),
        (OPEN, "ledger.import_file('chat.json')"),
        (OPEN, "turnledger.Ledger(f'jsonl:///{os.getpid()}').close()"),
    ],
    ids=["a name", "parse", "a file", "a store"],
)
def test_a_fork_waits_for_an_import(prepare, use, tmp_path):
    (tmp_path / "chat.json").write_text('[{"role": "user", "content": "Hello"}]')
    assert survives(prepare, use, tmp_path)


def test_an_import_that_outlasts_the_wait_begins_again_in_the_child(tmp_path):
    impatient = "from turnledger_infrastructure import forks; forks.imports.patience = 0"
    assert survives(impatient, "turnledger.Message", tmp_path, seconds=600)


def test_the_hosts_own_import_is_neither_waited_for_nor_undone(tmp_path):
    (tmp_path / "host.py").write_text("")
    patient = "from turnledger_infrastructure import forks; forks.imports.patience = 600"
    program = PROGRAM.format(prepare=patient, use="import host", seconds=600)
    program = program.replace("    use()\n", "    sys.modules['host']\n")
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=120)
