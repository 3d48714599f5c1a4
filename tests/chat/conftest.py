import pytest

from finback.chat.tokenizer import Tokenizer
from support.vocabularies import real_tokenizer, small_vocabulary


@pytest.fixture(scope="session")
def real():
    return real_tokenizer()


@pytest.fixture(scope="session")
def small():
    return Tokenizer(small_vocabulary())
