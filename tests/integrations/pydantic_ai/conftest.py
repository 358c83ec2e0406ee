import pytest
from pydantic_ai import models

from support.adapters import database_url  # noqa: F401

models.ALLOW_MODEL_REQUESTS = False


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")
