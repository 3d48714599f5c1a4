"""`pull`: chooses a model's files on the hub, checks for room, and puts them in the hub's cache."""

import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import are_symlinks_supported
from huggingface_hub.utils import httpx

from finback.core.errors import DownloadError, OptionError
from finback.core.progress import Progress, no_progress
from finback.core.units import format_bytes
from finback.weights.hub.bundles import Bundle, find_bundles, list_choices
from finback.weights.hub.cache import find_cached, repository_folder
from finback.weights.hub.catalog import DRAFTERS, MODELS, RepoPattern, parse_name
from finback.weights.hub.transfer import RemoteFile, fetch_blob

LISTING_TIMEOUT_S = 30
_CHECKSUM = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

_log = logging.getLogger(__name__)


def pull(name: str, progress: Progress = no_progress) -> Path:
    """Download what the cache lacks of a model, and return the path to open it by."""
    if not (source := parse_name(name)):
        raise OptionError(
            f"There is no model called {name!r}. Choose from {', '.join([*MODELS, *DRAFTERS])}, "
            "or name a repository as OWNER/REPO[:PATTERN]."
        )
    with _explained(name, source):
        try:
            listing = HfApi().model_info(source.repo, timeout=LISTING_TIMEOUT_S)
        except (errors.OfflineModeIsEnabled, httpx.TransportError):
            if cached := find_cached(source):
                _log.warning("The hub is out of reach, so this copy may not be the latest.")
                return cached
            raise
        if not (commit := listing.sha) or not _CHECKSUM.fullmatch(commit):
            raise DownloadError("the hub's listing names no commit")
        bundle = _choose(source, {file.rfilename for file in listing.siblings or ()})
        names = (*bundle.weights, *bundle.companions)
        files = [_describe(source.repo, commit, each) for each in names]
        _download([file for file in files if not _is_cached(source.repo, commit, file)], progress)
        return _link(source.repo, commit, files) / bundle.to_open


def _choose(source: RepoPattern, files: set[str]) -> Bundle:
    everything, matches = find_bundles(files, ""), find_bundles(files, source.pattern)
    if not everything:
        raise DownloadError(f"{source.repo} has no GGUF file, and no safetensors with a config")
    if len(matches) != 1:
        problem = f"{len(matches)} models match" if matches else f"nothing matches {source.pattern}"
        raise DownloadError(
            f"{problem}. Put part of one of these names after {source.repo} and a colon:"
            + list_choices(matches or everything)
        )
    if not matches[0].whole:
        raise DownloadError(f"the repository lacks some parts of {matches[0].weights[0]}")
    return matches[0]


def _describe(repo: str, commit: str, name: str) -> RemoteFile:
    url = hf_hub_url(repo, name, revision=commit)
    found = get_hf_file_metadata(url, retry_on_errors=True)
    if found.size is None or not found.etag or not _CHECKSUM.fullmatch(found.etag):
        raise DownloadError(f"the hub gives no size or no checksum for {name}")
    folder = repository_folder(repo)
    blob, path = folder / "blobs" / found.etag, folder / "snapshots" / commit / name
    return RemoteFile(name, url, found.size, blob, path)


def _is_cached(repo: str, commit: str, file: RemoteFile) -> bool:
    """Whether the hub's cache already holds a file.

    The hub's client also refuses here a name that would lead out of the snapshot.
    """
    return hf_hub_download(repo, file.name, revision=commit, dry_run=True).is_cached


def _download(files: Sequence[RemoteFile], progress: Progress) -> None:
    if not files:
        return
    total, held = sum(file.nbytes for file in files), sum(file.bytes_held() for file in files)
    _check_room(files[0].blob, total - held)
    task = f"Downloading {format_bytes(total)}"
    if held:
        task += f" (had {format_bytes(held)})"
    before = 0
    for file in files:

        def received(done: int, before: int = before) -> None:
            progress(task, before + done, total)

        def verified(done: int, before: int = before) -> None:
            progress("Verifying", before + done, total)

        fetch_blob(file, received, verified)
        if not are_symlinks_supported():  # as on exFAT, where `_link` would make a second copy
            file.path.parent.mkdir(parents=True, exist_ok=True)
            file.blob.replace(file.path)
        before += file.nbytes


def _check_room(blob: Path, needed: int) -> None:
    folder = next(parent for parent in blob.parents if parent.exists())
    if (free := shutil.disk_usage(folder).free) < needed:
        raise DownloadError(
            f"it needs {format_bytes(needed)} more, and the disk of {folder} has "
            f"{format_bytes(free)} free. Make room, or set HF_HUB_CACHE to a folder on another disk"
        )


def _link(repo: str, commit: str, files: Sequence[RemoteFile]) -> Path:
    """Give the downloaded blobs their names in the snapshot, and return the snapshot's folder.

    Every blob is in place by then, so the hub's client downloads nothing.
    """
    for file in files:
        path = Path(hf_hub_download(repo, file.name, revision=commit))
        if (size := path.stat().st_size) != file.nbytes:
            raise DownloadError(
                f"the cached {file.name} has {size:,} bytes instead of {file.nbytes:,}. "
                f"Delete {path.resolve()} and try again"
            )
    # `hf cache prune` deletes snapshots that no branch points at.
    reference = repository_folder(repo) / "refs" / "main"
    if not reference.is_file() or reference.read_text(errors="replace") != commit:
        reference.parent.mkdir(exist_ok=True)
        reference.write_text(commit)
    return repository_folder(repo) / "snapshots" / commit


@contextmanager
def _explained(name: str, source: RepoPattern) -> Iterator[None]:
    """Turn any failure in the block into a `DownloadError` that names the model and the cause."""
    try:
        yield
    except (DownloadError, OSError, ValueError, httpx.HTTPError) as error:
        cause = _cause(error, source.repo)
        ending = "" if "\n" in cause else "."
        raise DownloadError(f"Cannot pull {name}: {cause.rstrip('.')}{ending}") from None


def _cause(error: Exception, repo: str) -> str:
    match error:
        case errors.GatedRepoError():
            return f"{repo} is gated. Accept its terms on the hub, then run `hf auth login`"
        case errors.RepositoryNotFoundError():
            return f"the hub has no repository {repo}. If it is private, run `hf auth login`"
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set, and the model is not in the cache"
        case errors.HfHubHTTPError():
            detail = f" ({error.server_message})" if error.server_message else ""
            return f"the hub answered {error.response.status_code}{detail}"
        case httpx.TransportError():
            return f"{HfApi().endpoint} cannot be reached ({str(error) or type(error).__name__})"
        case OSError(strerror=str(reason)):
            return f"writing to {error.filename or repository_folder(repo)} failed: {reason}"
        case _:
            return str(error)
