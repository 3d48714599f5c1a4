"""What `finback bench --profile` and `finback eval` need of a `Model` beyond its public methods."""

from collections.abc import Sequence

from finback.api.model import Model
from finback.engine.request import LogitsReader
from finback.stage.interface import Stage
from finback.stage.watched import WatchedStage


def take_stage(model: Model) -> Stage:
    """Return a model's stage, to step it past the engine. The model can then only be closed."""
    stage = model._stage
    return stage.inner if isinstance(stage, WatchedStage) else stage


def read_logits(model: Model, token_ids: Sequence[int], chunk: int, read: LogitsReader) -> None:
    """Hand `read` what `Model.logits` would return, a step at a time, and keep none of it."""
    model._engine.read_logits(token_ids, chunk, read)
