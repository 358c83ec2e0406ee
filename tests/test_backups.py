"""The manual's commands to back up and restore, run as they are written."""

import os
import re
import secrets
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from string import Template
from threading import Event

import pytest

from support.conversation import assistant, calls, sql, texts, user
from support.manual import ROOT
from support.postgres import program, skip_unless_installed
from turnledger import Ledger, LogRewound, Preserved, SessionErased

PAGE = (ROOT / "docs/operating.md").read_text("utf-8")


def commands(heading):
    section = re.search(rf"^#+ {heading}\n(.*?)^#", PAGE, re.DOTALL | re.MULTILINE)[1]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


@pytest.fixture(params=["SQLite", "JSONL", "PostgreSQL"])
def kind(request):
    return request.param


@pytest.fixture
def urls(kind, request):
    if kind != "PostgreSQL":
        form = "sqlite:///{}.db" if kind == "SQLite" else "jsonl:///{}"
        return form.format("agents"), form.format("restored")
    server, names = request.getfixturevalue("postgres_server"), ["live", "restored"]
    names = [f"{name}_{secrets.token_hex(4)}" for name in names]
    for name in names:
        server.ask(f"CREATE DATABASE {name}")
    return [f"{server.url.rpartition('/')[0]}/{name}" for name in names]


@pytest.fixture
def shell(kind, urls, cli):
    with skip_unless_installed():
        tool = program({"SQLite": "sqlite3", "JSONL": "flock", "PostgreSQL": "pg_dump"}[kind])
    path = os.pathsep.join([str(Path(tool).parent), os.environ["PATH"]])

    def run(script):
        for line in Template(script).substitute(STORE=urls[0], RESTORED=urls[1]).splitlines():
            if line.startswith("turnledger "):  # In this process, which spares it a start-up.
                assert cli(*shlex.split(line)[1:], store=None).status == 0
            else:
                subprocess.run(line, shell=True, env=os.environ | {"PATH": path}, check=True)

    return run


@pytest.mark.long
def test_a_restore_has_what_was_acknowledged_and_nothing_that_was_erased_since(
    kind, urls, shell, is_encrypted
):
    [list_erasures], [prepare] = commands("Backup and restore"), commands("Before serving again")
    back_up, restore = commands(kind)
    with Ledger(urls[0], tenant="acme") as live, ThreadPoolExecutor(1) as pool:
        live.for_tenant("globex").create("gone", user="alice", history=[user("zebra")])
        live.create("partly", history=[user("zebra"), assistant("kept")])
        refund = live.create("refund", history=[user("Refund it"), calls("c1")])
        refund.request_approval("c1")
        [call], busy, done = refund.open_calls, live.create("busy"), Event()
        busy.append(user("before"))
        assert live.search("zebra")
        lifted = live.preserve(session_id="partly", reason="case 1")

        def write():
            while not done.wait(0.01):
                busy.append(user("during"), assistant("during"))

        writing = pool.submit(write)
        try:
            shell(back_up)
        finally:
            done.set()
        writing.result()
        refund.decide("c1", approved=True)
        live.create("later", user="bob", history=[user("zebra")])
        live.release(lifted.id, reason="closed")
        live.erase(user="bob")
        live.erase(session_id="partly", versions=[2])
        live.for_tenant("globex").erase(user="alice")
        placed = live.acting_as("counsel").preserve(session_id="partly", reason="case 2")
        cursor, written = live.events()[-1].cursor, texts(busy.context())
        shell(list_erasures)

    shell(restore)
    with Ledger(urls[1], tenant="acme") as restored:
        assert bool(restored.search("zebra")) != is_encrypted  # A keyring repeats the erasures.
    shell(prepare)
    shell(prepare.splitlines()[0])
    with Ledger(urls[1], tenant="acme") as restored:
        globex = restored.for_tenant("globex")
        assert restored.search("zebra") == globex.search("zebra") == []
        assert texts(restored.session("partly").context()) == ["[erased]", "kept"]
        for ledger, id in ((globex, "gone"), (restored, "later")):
            with pytest.raises(SessionErased):
                ledger.session(id)
        assert restored.preservations() == [placed]
        with pytest.raises(Preserved):
            restored.erase(session_id="partly")
        kept = texts(restored.session("busy").context())
        assert len(kept) % 2 == 1 and kept == written[: len(kept)]
        assert restored.session("refund").open_calls == [call]
        with pytest.raises(LogRewound):
            list(restored.follow(after=cursor, timeout=0))
        restored.session("busy").append(user("after"))
        assert restored.verify(all_tenants=True).ok
    assert kind != "SQLite" or sql("restored.db", "PRAGMA journal_mode") == [("wal",)]
    for file in Path().glob("[br]*"):
        assert not file.stat().st_mode & 0o077
        for each in [file, *file.rglob("*")] if file.name.startswith("restored") else ():
            assert each.is_dir() or b"zebra" not in each.read_bytes()
