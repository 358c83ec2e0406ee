import io
import json
import os
import sys
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import HealthCheck, settings

from turnledger import Ledger
from turnledger.cli.app import run as run_command

pytest_plugins = [
    "support.encryption",
    "support.postgres",
    "support.quickening",
    "support.sampling",
]

STORES = os.environ.get("TURNLEDGER_TEST_STORES", "memory,sqlite,jsonl,postgres").split(",")

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "steady", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("steady")


def pytest_configure(config):
    # No framework sends a trace anywhere, from this process or from one that it starts.
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    os.environ["LANGSMITH_TRACING_V2"] = "false"
    os.environ["LANGSMITH_ENDPOINT"] = "http://127.0.0.1:9"
    # Each xdist worker has a thread of its own, so from Python 3.12 every fork would warn.
    config.addinivalue_line("filterwarnings", "ignore:This process .* is multi-threaded")
    config.addinivalue_line("markers", "every_store: its `ledger` is each kind of store in turn")


def pytest_generate_tests(metafunc):
    """A test runs in memory, unless it is about something that a store can change.

    Naming the stores runs every test on each of them.
    """
    test, fixtures = metafunc.definition, metafunc.fixturenames
    is_wanted = test.get_closest_marker("every_store") or "TURNLEDGER_TEST_STORES" in os.environ
    if is_wanted and "ledger" in fixtures and "any_url" not in fixtures:
        metafunc.parametrize("ledger", STORES, indirect=True)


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
    monkeypatch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")
    for name in ("STORE", "TENANT", "VIEWS", "ACTOR", "EMBEDDER", "SEARCH_TOOL_OUTPUT"):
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


@pytest.fixture
def sqlite_url(url):
    return url


@pytest.fixture
def jsonl_url(tmp_path):
    return f"jsonl:///{tmp_path}/ledger"


@pytest.fixture(params=[kind for kind in STORES if kind != "memory"])
def durable_url(request):
    """An empty store of each kind that other processes can open."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def memory_url():
    return "memory://"


@pytest.fixture(params=STORES)
def any_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def ledger(request, clock):
    """In memory, unless the test is marked `every_store` or also takes `any_url`."""
    kind = "any" if "any_url" in request.fixturenames else getattr(request, "param", "memory")
    with Ledger(request.getfixturevalue(f"{kind}_url"), clock=clock) as ledger:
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
            run_command()
        return Ran(exited.value.code, *capsys.readouterr())

    return run
