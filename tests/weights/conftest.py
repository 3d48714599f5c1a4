import pytest

from support.layouts import random_model


@pytest.fixture(scope="session")
def small():
    """A small random model, which tests share and must not edit."""
    return random_model()
