import os

import pytest

from released import stores

KINDS = os.environ.get("TURNLEDGER_TEST_STORES", ",".join(stores.KINDS)).split(",")


@pytest.fixture(params=stores.releases(), ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture(params=[kind for kind in stores.KINDS if kind in KINDS])
def kind(request):
    return request.param


@pytest.fixture
def copy_url(release, kind, request, tmp_path):
    if kind == "postgres":
        return stores.restore_dump(release, request.getfixturevalue("postgres_server"))
    return stores.copy_files(release, kind, tmp_path)


@pytest.fixture
def old(copy_url):
    """A ledger on a copy of a released store."""
    with stores.open_later(copy_url, create=False) as ledger:
        yield ledger


@pytest.fixture
def recorded(release, kind):
    return stores.recorded(release, kind)
