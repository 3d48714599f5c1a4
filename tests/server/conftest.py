import pytest

from support.serving import scripted_server


@pytest.fixture(scope="session")
def shared_server():
    with scripted_server() as server:
        yield server


@pytest.fixture
def server(shared_server):
    """One server for all the tests that leave its engine running and idle."""
    shared_server.says("ok")
    return shared_server
