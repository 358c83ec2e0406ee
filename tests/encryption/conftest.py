import pytest

from support.encryption import MASTER
from support.postgres import with_options
from turnledger import Keyring, Ledger


@pytest.fixture
def keys_path(tmp_path):
    return tmp_path / "keys" / "keys.db"


@pytest.fixture
def keys_url(request, keys_path):
    """A file, unless the test gives `postgres` for this."""
    if getattr(request, "param", "sqlite") == "sqlite":
        return f"sqlite:///{keys_path}"
    url = request.getfixturevalue("postgres_url")
    return with_options(url, schema=f"keys_{url.rpartition('=')[2]}")


@pytest.fixture
def keyring(keys_url):
    return Keyring(keys_url, master=MASTER)


@pytest.fixture
def locked(url, keyring):
    """An encrypted SQLite store."""
    with Ledger(url, keyring=keyring) as ledger:
        yield ledger
