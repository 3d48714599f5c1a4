"""A text file as prompts of token ids, in memory that does not grow with the text."""

import io
from array import array
from collections.abc import Iterator
from typing import IO

from finback.chat.memo import last_cut
from finback.chat.tokenizer import Tokenizer
from finback.core.errors import OptionError
from finback.core.text_files import wide_encoding
from finback.core.user_input import expand_home

BLOCK_CHARACTERS = 2**18
_ID = "I"  # the typecode of a stored token id


class Corpus:
    """A text's token ids, kept in `store`. It is read once, so it may come through a pipe."""

    def __init__(
        self, name: str, tokenizer: Tokenizer, store: IO[bytes], limit: int | None
    ) -> None:
        """Tokenize the file `name` as far as `limit` tokens. A marker's spelling is plain text."""
        self.tokens = 0
        self._store = store
        self._bos = tokenizer.vocabulary.bos
        for excerpt in _excerpts(name):
            ids = tokenizer.encode(excerpt, markers=False)[: limit and limit - self.tokens]
            try:
                store.write(array(_ID, ids))
                store.flush()
            except OSError as error:
                raise OptionError(f"Cannot write in --scratch-dir: {error.strerror}.") from None
            self.tokens += len(ids)
            if self.tokens == limit:
                break
        if not self.tokens:
            raise OptionError(f"--text {name} is empty.")

    def prompts(self, ctx: int) -> Iterator[list[int]]:
        """Cut the text into prompts for a context, each after the token that begins a sequence."""
        length = ctx - 2  # a prompt must also leave room for one token of an answer
        self._store.seek(0)
        while stored := self._store.read(length * array(_ID).itemsize):
            yield [self._bos, *array(_ID, stored)]


def _excerpts(name: str) -> Iterator[str]:
    """Read a file in excerpts that end where the tokenizer cuts anyway, with LF line ends."""
    try:
        with expand_home(name).open("rb") as raw:
            encoding = wide_encoding(raw.peek()) or "utf-8-sig"
            with io.TextIOWrapper(raw, encoding) as file:
                text = ""
                while block := file.read(BLOCK_CHARACTERS):
                    cut = last_cut(text) or len(text)
                    yield text[:cut]
                    text = text[cut:] + block
                yield text
    except OSError as error:
        raise OptionError(f"Cannot read --text {name}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise OptionError(f"--text {name} is not {error.encoding.upper()} text.") from None
