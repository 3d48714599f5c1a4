import pytest

from finback.chat.tokenizer import Tokenizer
from support.vocabularies import as_v41, real_tokenizer, real_v41_tokenizer, small_vocabulary


@pytest.fixture(scope="session")
def real():
    return real_tokenizer()


@pytest.fixture(scope="session")
def small():
    return Tokenizer(small_vocabulary())


@pytest.fixture(scope="session")
def real_v41():
    return real_v41_tokenizer()


@pytest.fixture(scope="session")
def small_v41():
    return Tokenizer(as_v41(small_vocabulary()))
