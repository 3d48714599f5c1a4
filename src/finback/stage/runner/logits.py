"""Work on logits outside a step's CUDA graph: editing them, and reporting log-probabilities."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finback.core.batch import LogitsEdit
from finback.core.sampling import MAX_LOGPROBS, Token
from finback.stage.runner.inputs import on_device

FORBIDDEN = -1e30  # finite, since the sampler takes an infinite logit for a broken model
ROW_ALIGNMENT = 16  # logits; a GPU's softmax sums a row in an order that depends on its address
SPARE_ALTERNATIVES = 12  # so that a tie for the last place is broken by id too


def apply_edit(logits: Tensor, logits_edit: LogitsEdit) -> None:
    """Edit f32 [samples, vocab] logits in place, without waiting for their device."""
    vocab = logits.shape[1]
    if logits_edit.repeated is not None:
        factors = np.ones(vocab, np.float32)
        factors[_unpack(logits_edit.repeated, vocab)] = logits_edit.repetition_penalty
        penalty = on_device(factors, logits.device)
        logits.copy_(torch.where(logits > 0, logits / penalty, logits * penalty))
    if logits_edit.bias or logits_edit.allowed is not None:
        logits += on_device(_offsets(logits_edit, vocab), logits.device)


def _offsets(logits_edit: LogitsEdit, vocab: int) -> np.ndarray:
    """An edit's bias and mask as f32 [vocab], to add to the logits."""
    offsets = np.zeros(vocab, np.float32)
    offsets[list(logits_edit.bias)] = list(logits_edit.bias.values())
    if logits_edit.allowed is not None:
        offsets[~_unpack(logits_edit.allowed, vocab)] = FORBIDDEN
    return offsets


def _unpack(mask: bytes, vocab: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(mask, np.uint8), count=vocab, bitorder="little").view(bool)


@dataclass(frozen=True)
class Logprobs:
    """Log-probabilities on the host, valid once the device has done all that was queued before."""

    chosen: Tensor  # f32 [tokens]
    best_ids: Tensor  # i64 [tokens, at least MAX_LOGPROBS]
    best: Tensor  # f32, likewise

    @classmethod
    def of(cls, logits: Tensor, tokens: Tensor) -> "Logprobs":
        vocab = logits.shape[1]
        if padding := -vocab % ROW_ALIGNMENT:
            logits = torch.nn.functional.pad(logits, (0, padding), value=-math.inf)
        logprobs = logits.log_softmax(1)[:, :vocab]
        chosen = logprobs.gather(1, tokens.long().clamp(min=0)[:, None])[:, 0]
        best = logprobs.topk(min(MAX_LOGPROBS + SPARE_ALTERNATIVES, vocab))
        return cls(to_host(chosen), to_host(best.indices), to_host(best.values))

    def describe(self, row: int, token: int, alternatives: int) -> Token:
        """A row's token and its best alternatives. Ties go by id, since torch's order varies."""
        pairs = zip(self.best_ids[row].tolist(), self.best[row].tolist(), strict=True)
        best = sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[:alternatives]
        return Token(token, float(self.chosen[row]), tuple(best))


def to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)
