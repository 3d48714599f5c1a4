"""One file's bytes, from the hub to a blob in its cache, across lost connections and restarts.

`huggingface_hub` deletes a partial file when its process stops, which costs too much at 80 GiB. So
the bytes are fetched here, through its client. A blob is named only once its checksum is right.
"""

import errno
import fcntl
import hashlib
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import constants, get_session
from huggingface_hub.utils import (
    build_hf_headers,
    hf_raise_for_status,
    httpx,
    parse_ratelimit_headers,
)

from finback.core.errors import DownloadError
from finback.core.units import GIB, MIB

REQUEST_BYTES = GIB  # asked for at a time
RETRY_PAUSES_S = (0, 1, 2, 4, 8, 16)  # starts over whenever new bytes arrive
MAX_RATE_LIMIT_S = 600  # twice the hub's period
_TRANSIENT = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RemoteFile:
    """A file on the hub, and the places that it takes in the cache."""

    name: str
    url: str
    nbytes: int
    blob: Path  # named by the file's checksum
    path: Path  # in the snapshot

    @property
    def partial(self) -> Path:
        return self.blob.with_name(f"{self.blob.name}.incomplete")

    def bytes_held(self) -> int:
        return min(self.partial.stat().st_size, self.nbytes) if self.partial.exists() else 0


def fetch_blob(
    remote: RemoteFile, received: Callable[[int], None], verified: Callable[[int], None]
) -> None:
    """Download or resume a file, verify its checksum, and move it to its blob.

    The callbacks get the number of the file's bytes that are done so far.
    """
    remote.blob.parent.mkdir(parents=True, exist_ok=True)
    with remote.partial.open("a+b") as file:
        _lock(remote, file)
        if remote.blob.exists():  # another process has finished it meanwhile
            remote.partial.unlink(missing_ok=True)
            return
        _complete(remote, file, received)
        if not _is_intact(remote, file, verified):
            remote.partial.unlink()
            raise DownloadError(
                f"{remote.name} does not match its checksum, and was discarded. "
                "The same command downloads it afresh"
            )
        os.fsync(file.fileno())
        remote.partial.replace(remote.blob)


def _lock(remote: RemoteFile, file: BinaryIO) -> None:
    """Lock a partial file, or refuse it if another process is downloading it.

    Some cluster file systems have no locks. There the checksum catches a second writer.
    """
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise DownloadError(f"another process is downloading {remote.name}") from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise


def _complete(remote: RemoteFile, file: BinaryIO, received: Callable[[int], None]) -> None:
    furthest, pauses = file.seek(0, os.SEEK_END), iter(RETRY_PAUSES_S)
    while file.tell() < remote.nbytes:
        cause, limited_for = None, 0
        try:
            _append_range(remote, file, received)
        except httpx.TransportError as error:
            cause = str(error) or type(error).__name__
        except httpx.HTTPStatusError as error:
            cause = f"the hub answered {error.response.status_code}"
            limited_for = _rate_limit_seconds(error.response)
        if file.tell() > furthest:
            furthest, pauses = file.tell(), iter(RETRY_PAUSES_S)
            if cause is None:
                continue
        stopped = f"{remote.name} stopped at byte {file.tell():,} ({cause or 'no more came'})"
        if (pause := next(pauses, None)) is None:
            raise DownloadError(f"{stopped}. The same command resumes it")
        pause = max(pause, limited_for)
        _log.warning("%s. Trying again in %d s.", stopped, pause)
        time.sleep(pause)


def _rate_limit_seconds(response: httpx.Response) -> int:
    """How long the hub says that it will refuse requests, or 0."""
    limit = parse_ratelimit_headers(response.headers)
    if limit is None or response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
        return 0
    return min(limit.reset_in_seconds + 1, MAX_RATE_LIMIT_S)  # the header rounds down


def _append_range(remote: RemoteFile, file: BinaryIO, received: Callable[[int], None]) -> None:
    last = min(file.tell() + REQUEST_BYTES, remote.nbytes) - 1
    headers = {"Range": f"bytes={file.tell()}-{last}", "Accept-Encoding": "identity"}
    with get_session().stream(
        "GET",
        remote.url,
        headers=build_hf_headers(headers=headers),
        follow_redirects=True,  # which drops the token when the host changes
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    ) as response:
        if response.is_server_error or response.status_code in _TRANSIENT:
            response.raise_for_status()  # to be tried again
        hf_raise_for_status(response)
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:  # a mirror that ignores ranges
            file.truncate(file.seek(0))
        for data in response.iter_bytes():
            file.write(data)
            file.flush()
            received(file.tell())
            if file.tell() > remote.nbytes:
                return


def _is_intact(remote: RemoteFile, file: BinaryIO, verified: Callable[[int], None]) -> bool:
    """Whether a file matches its blob's name: a SHA-256, or for a small file its id in Git."""
    if file.tell() != remote.nbytes:
        return False
    checksum = remote.blob.name
    digest = hashlib.sha256() if len(checksum) == 64 else hashlib.sha1(b"blob %d\0" % remote.nbytes)
    file.seek(0)
    while data := file.read(4 * MIB):
        digest.update(data)
        verified(file.tell())
    return digest.hexdigest() == checksum
