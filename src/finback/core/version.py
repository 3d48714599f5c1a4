"""The version of finback that is installed."""


def installed_version() -> str | None:
    """Return the version, or None for a source tree that is not installed."""
    from importlib import metadata  # slow to import, and few commands ask

    try:
        return metadata.version("finback")
    except metadata.PackageNotFoundError:
        return None
