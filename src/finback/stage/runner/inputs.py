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
    """Views of the block. A draw is a row whose next token is sampled."""

    words: Tensor
    tokens: Tensor  # i32 [rows]
    places: Tensor  # i32 [rows, 4], as in `Step`
    row_draws: Tensor  # i32 [rows]: each one's draw, or the number of draws
    draw_rows: Tensor  # i32 [draws]
    draw_slots: Tensor  # i32 [draws]
    draw_integers: Tensor  # i32 [draws, 4], as in `SamplingBatch`
    draw_floats: Tensor  # f32 [draws, 4]

    @classmethod
    def empty(cls, rows: int, draws: int, device: torch.device) -> "Inputs":
        sections = _sections(rows, draws)
        words = torch.empty(sections[-1].stop, dtype=torch.int32, device=device)
        tokens, places, *indices, integers, floats = (words[s] for s in sections)
        row_draws, draw_rows, draw_slots = indices
        return cls(
            words,
            tokens,
            places.view(rows, 4),
            row_draws,
            draw_rows,
            draw_slots,
            integers.view(draws, 4),
            floats.view(torch.float32).view(draws, 4),
        )

    def upload(self, batch: Batch, spare_slot: int) -> None:
        """Rows and draws that the batch leaves over become padding."""
        sections = _sections(self.tokens.shape[0], self.draw_rows.shape[0])
        words = np.zeros(sections[-1].stop, np.int32)
        _fill(batch, spare_slot, *(words[section] for section in sections))
        send(words, self.words)


def send(words: np.ndarray, target: Tensor) -> None:
    host = torch.from_numpy(words)
    # torch does not reuse a pinned block until the copy from it has finished.
    target.copy_(host.pin_memory() if target.is_cuda else host, non_blocking=True)


def fill_draw(options: Sampling, position: int, integers: np.ndarray, floats: np.ndarray) -> None:
    """One row each of `SamplingBatch`, as u32 and f32."""
    seed_high, seed_low = divmod(options.seed, 2**32)
    integers[:] = options.top_k, position, seed_low, seed_high
    floats[:] = _as_f32(options.temperature), options.top_p, options.min_p, 0


def _sections(rows: int, draws: int) -> list[slice]:
    sections, start = [], 0
    for size in (rows, 4 * rows, rows, draws, draws, 4 * draws, 4 * draws):
        sections.append(slice(start, start + size))
        # Triton compiles a kernel anew for a pointer that is not aligned to 16 bytes.
        start += size + -size % 4
    return sections


def _fill(batch: Batch, spare_slot: int, *sections: np.ndarray) -> None:
    tokens, places, row_draws, draw_rows, draw_slots, integers, floats = sections
    places = places.reshape(-1, 4)
    integers, floats = (
        integers.view(np.uint32).reshape(-1, 4),
        floats.view(np.float32).reshape(-1, 4),
    )
    places[:, 3], row_draws[:], draw_slots[:] = PADDING_END, len(draw_rows), spare_slot
    row = draw = 0
    for span in batch:
        rows = slice(row, row + len(span.tokens))
        tokens[rows] = span.tokens
        places[rows, 0] = np.arange(span.start, span.end)
        places[rows, 1:] = span.slot, span.start, span.end
        row = rows.stop
        if options := span.sampling:
            if not span.drafts:  # no span is launched behind a verification, so none asks
                draw_slots[draw] = span.slot
            for back in range(span.drafts, -1, -1):
                draw_rows[draw], row_draws[row - 1 - back] = row - 1 - back, draw
                fill_draw(options, span.end - back, integers[draw], floats[draw])
                draw += 1


def _as_f32(temperature: float) -> float:
    """Keeps logits divided by it finite. Below the least, a draw is greedy in any case."""
    return 0.0 if temperature < 1e-20 else min(temperature, 1e20)
