"""A batch as one block of 32-bit words, so that a step needs a single copy to the device.

The block is filled without torch, whose calls are slow enough to show when a step cannot be
launched ahead of time.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finback.core.batch import Batch
from finback.core.sampling import Sampling
from finback.ops.operands import PADDING_END


@dataclass(frozen=True)
class Inputs:
    """Views of the block, for T tokens of which S have their next token sampled."""

    words: Tensor
    tokens: Tensor  # i32 [T]
    places: Tensor  # i32 [T, 4], as in `Step`
    token_samples: Tensor  # i32 [T]: each token's sample, or S for none
    sample_indices: Tensor  # i32 [S]: each sample's token, by its index in the step
    sample_slots: Tensor  # i32 [S]
    sample_integers: Tensor  # i32 [S, 4], as in `SamplingBatch`
    sample_floats: Tensor  # f32 [S, 4]

    @classmethod
    def empty(cls, num_tokens: int, num_samples: int, device: torch.device) -> "Inputs":
        sections = _sections(num_tokens, num_samples)
        words = torch.empty(sections[-1].stop, dtype=torch.int32, device=device)
        tokens, places, *indices, integers, floats = (words[s] for s in sections)
        token_samples, sample_indices, sample_slots = indices
        return cls(
            words,
            tokens,
            places.view(num_tokens, 4),
            token_samples,
            sample_indices,
            sample_slots,
            integers.view(num_samples, 4),
            floats.view(torch.float32).view(num_samples, 4),
        )

    def upload(self, batch: Batch, spare_slot: int) -> None:
        """Queue the copy of a batch. Tokens and samples that it leaves over become padding."""
        sections = _sections(self.tokens.shape[0], self.sample_indices.shape[0])
        words = np.zeros(sections[-1].stop, np.int32)
        _fill(batch, spare_slot, *(words[section] for section in sections))
        send(words, self.words)


def send(words: np.ndarray, target: Tensor) -> None:
    """Queue a copy of host words to the device."""
    host = torch.from_numpy(words)
    # torch does not reuse a pinned block until the copy from it has finished.
    target.copy_(host.pin_memory() if target.is_cuda else host, non_blocking=True)


def on_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Queue a copy of host values to a new tensor. An unpinned copy would wait for the device."""
    host = torch.from_numpy(values)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def fill_sampling(
    options: Sampling, position: int, integers: np.ndarray, floats: np.ndarray
) -> None:
    """Write one sample's options into its rows of a `SamplingBatch`, viewed as u32 and f32."""
    seed_high, seed_low = divmod(options.seed, 2**32)
    integers[:] = options.top_k, position, seed_low, seed_high
    floats[:] = _as_f32(options.temperature), options.top_p, options.min_p, 0


def _sections(num_tokens: int, num_samples: int) -> list[slice]:
    sections, start = [], 0
    for_tokens = [width * num_tokens for width in (1, 4, 1)]
    for_samples = [width * num_samples for width in (1, 1, 4, 4)]
    for size in for_tokens + for_samples:
        sections.append(slice(start, start + size))
        # Triton compiles a kernel anew for a pointer that is not aligned to 16 bytes.
        start += size + -size % 4
    return sections


def _fill(batch: Batch, spare_slot: int, *sections: np.ndarray) -> None:
    tokens, places, token_samples, sample_indices, sample_slots, integers, floats = sections
    places = places.reshape(-1, 4)
    integers, floats = (
        integers.view(np.uint32).reshape(-1, 4),
        floats.view(np.float32).reshape(-1, 4),
    )
    places[:, 3], token_samples[:], sample_slots[:] = PADDING_END, len(sample_indices), spare_slot
    stop = sample = 0
    for span in batch:
        first, stop = stop, stop + len(span.tokens)
        tokens[first:stop] = span.tokens
        places[first:stop, 0] = np.arange(span.start, span.end)
        places[first:stop, 1:] = span.slot, span.start, span.end
        if options := span.sampling:
            if not span.drafts:  # else only the acceptance tells which sample is the last
                sample_slots[sample] = span.slot
            for back in range(span.drafts, -1, -1):
                index = stop - 1 - back
                sample_indices[sample], token_samples[index] = index, sample
                fill_sampling(options, span.end - back, integers[sample], floats[sample])
                sample += 1
    np.maximum(tokens, 0, out=tokens)  # `Outcomes.complete` adds those that are not known yet


def _as_f32(temperature: float) -> float:
    """Clamp a temperature, to keep logits divided by it finite. A tiny one is greedy anyway."""
    return 0.0 if temperature < 1e-20 else min(temperature, 1e20)
