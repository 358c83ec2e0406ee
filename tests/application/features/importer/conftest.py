import pytest

from support.agent_files import ClaudeCode, Codex
from turnledger import Ledger


@pytest.fixture
def store():
    with Ledger("memory://") as ledger:
        yield ledger


@pytest.fixture
def claude():
    return ClaudeCode()


@pytest.fixture
def codex():
    return Codex()


@pytest.fixture(params=[ClaudeCode, Codex])
def agent(request):
    return request.param()
