"""A launched step, and how its tokens reach the host without stalling the next one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from finback.core.batch import Batch, SpanResult
from finback.core.sampling import MAX_LOGPROBS, Token
from finback.model.streams import Streams


@dataclass(frozen=True)
class Outputs:
    """What a step leaves on the device."""

    streams: Streams
    logits: Tensor | None = None  # f32 [draws, vocab]
    tokens: Tensor | None = None  # i32 [draws]


class LaunchedStep:
    """Queues its copies to the host at once, before a later step can overwrite the outputs."""

    def __init__(
        self,
        batch: Batch,
        outputs: Outputs,
        streams: Streams | None,
        logits: dict[int, Tensor],  # by slot
    ) -> None:
        self.streams = streams
        self._batch = batch
        self._logits = logits
        self._tokens: Tensor | None = None
        self._logprobs: list[Tensor] = []
        if outputs.logits is not None and outputs.tokens is not None:
            self._tokens = _to_host(outputs.tokens)
            if any(span.sampling and span.sampling.logprobs is not None for span in batch):
                logprobs = outputs.logits.log_softmax(1)
                chosen = logprobs.gather(1, outputs.tokens.long().clamp(min=0)[:, None])[:, 0]
                best = logprobs.topk(min(MAX_LOGPROBS, logprobs.shape[1]))
                self._logprobs = [_to_host(part) for part in (chosen, best.indices, best.values)]
        device = outputs.streams.values.device
        self._done = None
        if device.type == "cuda":
            self._done = torch.cuda.current_stream(device).record_event()

    def result(self) -> list[SpanResult]:
        if self._done is not None:
            self._done.synchronize()
        draws = enumerate([] if self._tokens is None else self._tokens.tolist())
        results = []
        for span in self._batch:
            logits = self._logits.get(span.slot)
            if span.sampling is None or self._tokens is None:
                results.append(SpanResult(logits=logits))
                continue
            draw, token = next(draws)
            if token < 0:
                results.append(SpanResult(logits=logits, finite=False))
            else:
                tokens = (self._describe(draw, token, span.sampling.logprobs),)
                results.append(SpanResult(tokens, logits))
        return results

    def _describe(self, draw: int, token: int, alternatives: int | None) -> Token:
        if alternatives is None:
            return Token(token)
        chosen, ids, values = (part[draw].tolist() for part in self._logprobs)
        return Token(token, chosen, tuple(zip(ids, values, strict=True))[:alternatives])  # type: ignore[arg-type]


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)
