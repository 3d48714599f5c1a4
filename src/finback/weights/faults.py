"""What goes wrong with a file of any kind, and how a refusal comes to name the file.

Readers raise a `ModelFileError` that gives only the cause, inside a `naming` block.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from finback.core.errors import ModelFileError
from finback.weights.tensors import Extent


class _NamedError(ModelFileError):
    """An error whose message already names its file."""


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the file's name before the cause of any error that the block raises.

    Of nested blocks, the innermost names the file.
    """
    try:
        yield
    except _NamedError:
        raise
    except ModelFileError as error:
        raise _NamedError(f"Cannot load {path}: {error}.") from None
    except OSError as error:
        raise _NamedError(f"Cannot load {path}: {error.strerror}.") from None


def check_is_file(path: Path, remedy: str) -> None:
    if not path.exists():
        raise ModelFileError(f"the file does not exist. {remedy}")
    if not path.is_file():  # opening a pipe would wait for ever
        raise ModelFileError("this is not a regular file")


def check_is_download(start: bytes) -> None:
    """From a file's first bytes, recognise what a failed download leaves in its place."""
    if not start:
        raise ModelFileError("the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise ModelFileError(
            "this is a Git LFS pointer, not the model. Fetch the model with `git lfs pull`"
        )
    if b"<html" in start[:512].lower() or b"<!doctype html" in start[:512].lower():
        raise ModelFileError("this is a web page. Download the file itself, not its page")


def damaged_header(cause: str) -> ModelFileError:
    return ModelFileError(f"the header is damaged: {cause}")


def truncated_header(file_bytes: int) -> ModelFileError:
    return ModelFileError(
        f"the file is truncated: it ends inside its header, after {file_bytes:,} bytes"
    )


def check_extents(runs: Iterable[tuple[Extent, str]], file_bytes: int) -> None:
    """Refuse a file whose tensors overlap, or run past its end."""
    end, previous = 0, ""
    for (_, start, size), name in sorted(runs):
        if start < end:
            raise ModelFileError(f"tensors {previous!r:.80} and {name!r:.80} overlap")
        end, previous = start + size, name
    if end > file_bytes:
        raise ModelFileError(
            f"the file is truncated: {end - file_bytes:,} of its {end:,} bytes are missing. "
            "Resume or repeat the download"
        )
