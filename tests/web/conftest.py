import pytest

from support.viewer import visitor
from turnledger import Ledger
from turnledger.cli.demo import inquiry


@pytest.fixture
def memory():
    with Ledger("memory://") as ledger:
        yield ledger


@pytest.fixture
def client(memory):
    with visitor(memory) as client:
        yield client


@pytest.fixture
def demo(memory):
    inquiry.run(memory, "demo")
    return memory
