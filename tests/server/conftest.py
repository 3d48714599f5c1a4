import pytest

from support.serving import scripted_server


@pytest.fixture(scope="session")
def shared_server():
    with scripted_server() as server:
        yield server


@pytest.fixture
def server(shared_server):
    """For tests that leave the engine running and idle."""
    shared_server.says("ok")
    return shared_server
