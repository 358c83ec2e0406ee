import pytest

from turnledger_projections.search import memory_index


@pytest.fixture
def as_if_many(monkeypatch):
    """Search goes through the inverted index, as it does where it can reach many passages."""
    monkeypatch.setattr(memory_index, "FEW_PASSAGES", 0)


@pytest.fixture(params=["few", "many"])
def either_way(request):
    if request.param == "many":
        request.getfixturevalue("as_if_many")
