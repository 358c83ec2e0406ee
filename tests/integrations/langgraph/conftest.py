import pytest

from turnledger import Ledger
from turnledger.integrations.langgraph import LedgerSaver


@pytest.fixture
def ledger():
    """The saver sees no store, so only the tests of crashes and size need a real one."""
    with Ledger("memory://") as ledger:
        yield ledger


@pytest.fixture
def saver(ledger):
    return LedgerSaver(ledger)
