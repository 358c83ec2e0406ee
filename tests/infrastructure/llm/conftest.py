import pytest

from support.provider_server import ProviderServer


@pytest.fixture(scope="module")
def server():
    with ProviderServer() as server:
        yield server
