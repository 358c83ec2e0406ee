import io
import json
import sys
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from turnledger import Ledger
from turnledger.cli import main


class Clock:
    def __init__(self):
        self.now = datetime(2026, 3, 1, 14, 0, tzinfo=UTC)

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += timedelta(seconds=seconds)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("STORE", "TENANT", "VIEWS", "ACTOR"):
        monkeypatch.delenv(f"TURNLEDGER_{name}", raising=False)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.db"


@pytest.fixture
def url(path):
    return f"sqlite:///{path}"


@pytest.fixture
def on_disk(url, clock):
    with Ledger(url, clock=clock) as ledger:
        yield ledger


@pytest.fixture(params=["memory", "sqlite"])
def ledger(request, url, clock):
    with Ledger("memory://" if request.param == "memory" else url, clock=clock) as ledger:
        yield ledger


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(url, capsys, monkeypatch):
    def run(*arguments, stdin=b"", store=url):
        chosen = ["--store", store] if store else []
        monkeypatch.setattr(sys, "argv", ["turnledger", *chosen, *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as exited:
            main()
        return Ran(exited.value.code, *capsys.readouterr())

    return run
