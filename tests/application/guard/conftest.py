import pytest

from support.provider_server import ProviderServer
from turnledger import Ledger


@pytest.fixture
def memory():
    with Ledger("memory://") as ledger:
        yield ledger


@pytest.fixture
def session(memory):
    return memory.create("s")


@pytest.fixture
def server():
    with ProviderServer() as server:
        yield server
