"""A batch as one block of 32-bit words, so that a step needs a single copy to the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finback.core.batch import Batch
from finback.ops.operands import PADDING_END


@dataclass(frozen=True)
class Inputs:
    """Views of the block. A draw is a row whose next token is sampled."""

    words: Tensor
    tokens: Tensor  # i32 [rows]
    places: Tensor  # i32 [rows, 4], as in `Step`
    draw_rows: Tensor  # i32 [draws]
    draw_slots: Tensor  # i32 [draws]
    draw_integers: Tensor  # i32 [draws, 4], as in `Draws`
    draw_floats: Tensor  # f32 [draws, 4]

    @classmethod
    def empty(cls, rows: int, draws: int, device: torch.device, *, pin: bool = False) -> "Inputs":
        sizes = [rows, 4 * rows, draws, draws, 4 * draws, 4 * draws]
        # Triton compiles a kernel anew for a pointer that is not aligned to 16 bytes.
        aligned = [size + -size % 4 for size in sizes]
        words = torch.empty(sum(aligned), dtype=torch.int32, device=device, pin_memory=pin)
        tokens, places, draw_rows, draw_slots, integers, floats = (
            part[:size] for part, size in zip(words.split_with_sizes(aligned), sizes, strict=True)
        )
        return cls(
            words,
            tokens,
            places.view(rows, 4),
            draw_rows,
            draw_slots,
            integers.view(draws, 4),
            floats.view(torch.float32).view(draws, 4),
        )

    def fill(self, batch: Batch, spare_slot: int) -> None:
        """Write a batch into a block on the host. Rows and draws left over become padding."""
        self.words.numpy()[:] = 0
        tokens, places = self.tokens.numpy(), self.places.numpy()
        draw_rows, draw_slots = self.draw_rows.numpy(), self.draw_slots.numpy()
        integers, floats = self.draw_integers.numpy().view(np.uint32), self.draw_floats.numpy()
        places[:, 3], draw_slots[:] = PADDING_END, spare_slot
        row = draw = 0
        for span in batch:
            rows = slice(row, row + len(span.tokens))
            tokens[rows] = span.tokens
            places[rows, 0] = np.arange(span.start, span.end)
            places[rows, 1:] = span.slot, span.start, span.end
            row = rows.stop
            if options := span.sampling:
                seed_high, seed_low = divmod(options.seed % 2**64, 2**32)
                draw_rows[draw], draw_slots[draw] = row - 1, span.slot
                integers[draw] = min(options.top_k, 2**30), span.end, seed_low, seed_high
                floats[draw] = _as_f32(options.temperature), options.top_p, options.min_p, 0
                draw += 1


def _as_f32(temperature: float) -> float:
    """Keeps logits divided by it finite. Below the least, a draw is greedy in any case."""
    return 0.0 if temperature < 1e-20 else min(temperature, 1e20)
