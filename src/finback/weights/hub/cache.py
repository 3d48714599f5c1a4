"""From what a user calls a model to its path. The hub's cache is read, and never the network."""

import os
import shlex
from pathlib import Path

from finback.core.errors import ModelFileError
from finback.core.user_input import expand_home
from finback.weights.hub.bundles import Bundle, find_bundles, list_choices
from finback.weights.hub.catalog import RepoPattern, parse_name


def locate(model: str | os.PathLike[str]) -> Path:
    """Return the absolute path of a model, given a path or a pulled name. An existing path wins."""
    path = expand_home(model).absolute()
    if not isinstance(model, str) or os.path.lexists(path) or not (source := parse_name(model)):
        return path
    folder, slash, _ = model.partition("/")
    if slash and not source.pattern and model.lower().endswith(".gguf"):
        return path  # a mistyped file, for the reader to refuse
    if cached := find_cached(source):
        return cached
    if slash and not source.pattern and Path(folder).is_dir():
        return path
    raise ModelFileError(
        f"Cannot load {model}: no file has that name, and it has not been downloaded in full. "
        f"To fetch it: finback pull {shlex.quote(model)}"
    )


def find_cached(source: RepoPattern) -> Path | None:
    """Return a complete copy's path in the hub's cache, from any program and at any revision."""
    found: dict[str, tuple[Bundle, Path]] = {}
    try:
        for snapshot in _snapshots(repository_folder(source.repo)):
            files = {p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()}
            for bundle in find_bundles(files, source.pattern):
                if bundle.whole:
                    found.setdefault(bundle.to_open, (bundle, snapshot / bundle.to_open))
    except OSError as error:
        raise ModelFileError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if len(found) > 1:
        raise ModelFileError(
            f"Several models of {source.repo} have been downloaded. Choose one with "
            f"{source.repo}:PATTERN:{list_choices(bundle for bundle, _ in found.values())}"
        )
    return next((path for _, path in found.values()), None)


def repository_folder(repo: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute() / f"models--{repo.replace('/', '--')}"


def _snapshots(repository: Path) -> list[Path]:
    """List a repository's cached revisions: the main branch's first, then the newest.

    A later commit that adds a file leaves the model's files in an older revision.
    """
    reference = repository / "refs" / "main"
    main = reference.read_text(errors="replace").strip() if reference.is_file() else None
    snapshots = repository.glob("snapshots/*/")
    return sorted(snapshots, key=lambda each: (each.name != main, -each.stat().st_mtime))
