import pytest

from turnledger import Ledger


@pytest.fixture
def in_memory(clock):
    """For rules, which are the same on every store."""
    with Ledger("memory://", clock=clock) as ledger:
        yield ledger
