"""The steps with which a CUDA graph's replay is compared with launching its kernels.

Only a few tokens of each are real, since a hybrid stage would have to fetch the others' experts.
"""

import logging
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from finback.core.batch import Span
from finback.core.config import Config
from finback.core.sampling import Sampling
from finback.model.cuts import carried, token_shape
from finback.model.forward import Transformer
from finback.stage.runner.results import Outputs

TRIAL_TOKENS = 4  # so that a step completes a group of compressed KV

_log = logging.getLogger(__name__)


def trial_steps(
    config: Config, layer: int, size: int, ctx: int, device: torch.device
) -> Iterator[tuple[Span, Tensor]]:
    """Two steps of one sequence that fit a graph, each with hidden states that enter `layer`.

    The second differs in every input, so a replay that reads the first's again goes wrong.
    """
    count = min(TRIAL_TOKENS, size, ctx // 2)
    source = torch.Generator(device).manual_seed(0)
    for start in (0, count):
        tokens = [(1 + position) % config.vocab for position in range(start, start + count)]
        span = Span(slot=0, start=start, tokens=tokens, pages=(0,), sampling=Sampling(seed=start))
        hidden = torch.randn((count, *token_shape(config, layer)), generator=source, device=device)
        if parts := carried(config, layer):  # random entries could be NaN, which hides all else
            hidden[:, parts.copies + parts.pre :] = 0
        yield span, hidden


def bits_of(model: Transformer, outputs: Outputs, span: Span) -> Tensor:
    """A copy of all that a step gave for its one span, as i32 so that NaN equals itself."""
    parts = [model.specified(outputs.hidden)[: len(span.tokens)]]
    parts += [each[:1] for each in (outputs.logits, outputs.tokens) if each is not None]
    return torch.cat([part.flatten().view(torch.int32) for part in parts])


def describe_wrong(sizes: Sequence[int]) -> str:
    listed = ", ".join(map(str, sizes))
    return f"replaying a graph gives other results than launching it, for steps of {listed} tokens"


def warn_of_wrong(gpu: str, sizes: Sequence[int]) -> None:
    _log.warning("On %s, %s. Running as with --no-graphs, more slowly.", gpu, describe_wrong(sizes))
