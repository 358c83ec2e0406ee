import pytest

from turnledger import Ledger
from turnledger.integrations.langgraph import LedgerSaver


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")
    monkeypatch.setenv("LANGSMITH_ENDPOINT", "http://127.0.0.1:9")


@pytest.fixture
def ledger():
    """The saver sees no store, so only the tests of crashes and size need a real one."""
    with Ledger("memory://") as ledger:
        yield ledger


@pytest.fixture
def saver(ledger):
    return LedgerSaver(ledger)
