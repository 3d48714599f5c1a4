"""Errors that a user can cause or must act on. Each message names its cause."""


class FinbackError(Exception):
    """Base of every error that finback reports as a message instead of a traceback."""


class ModelFileError(FinbackError):
    """The model's file is missing, damaged or of a kind that finback does not run."""


class DownloadError(FinbackError):
    """A model could not be fetched from the hub. What had arrived is kept."""


class DeviceError(FinbackError):
    """A device is absent, unusable with this install, or too small."""


class DeviceMemoryError(DeviceError):
    """An allocation failed although the plan had room for it."""


class PinningError(DeviceError):
    """The driver refuses to pin host memory that a stage cannot do without."""


class OptionError(FinbackError):
    """A flag or an argument of `load` has a value that cannot work."""


class RequestError(FinbackError):
    """One request is invalid. The model goes on serving others."""


class ContextLengthError(RequestError):
    """A prompt leaves no room in the context for an answer."""

    def __init__(self, prompt_tokens: int, ctx: int) -> None:
        # Coding agents compact their history when they see this first sentence.
        super().__init__(
            f"This model's maximum context length is {ctx} tokens. The prompt has "
            f"{prompt_tokens}, which leaves no room for an answer. Shorten it or raise --ctx."
        )


class EngineError(FinbackError):
    """The engine could not finish a request: it was closed, or a step failed."""


class WorkerLostError(EngineError):
    """A step needed a worker that has gone, and the KV cache of its layers has gone with it."""


class ClusterError(FinbackError):
    """A coordinator and a worker cannot work together, and trying again will not help."""


class LinkError(FinbackError):
    """A connection between nodes failed or carried nonsense. A new one may work."""
