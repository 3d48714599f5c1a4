"""Comparison with the golden logits; tests/data/README.md explains the limits."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file


class Agreement(NamedTuple):
    median: float
    p95: float
    top1: float

    def within(self, limits):
        return self.median <= limits.median and self.p95 <= limits.p95 and self.top1 >= limits.top1


F32_PLAIN = Agreement(1e-5, 1e-4, 0.99)
F32_ROUNDED = Agreement(0.022, 0.10, 0.94)
LOW_PRECISION = Agreement(0.07, 0.15, 0.86)
DEFAULTS = LOW_PRECISION._replace(median=0.035)  # what the GPU's default arithmetic must keep
V41_F32_ROUNDED = Agreement(0.04, 0.09, 0.91)
V41_LOW_PRECISION = Agreement(0.09, 0.17, 0.82)
V41_FIRST_POSITIONS = 1e-4  # the median error of f32 against rounded, at positions 0 to 8


def load_golden(name):
    with torch.device("cpu"):
        return load_file(Path(__file__).parents[1] / "data" / f"{name}.safetensors")


def agreement(logits, expected, top1):
    errors = (logits - expected).norm(dim=1) / expected.norm(dim=1)
    return Agreement(
        errors.median().item(), errors.quantile(0.95).item(), top1.float().mean().item()
    )


def against_golden(logits, golden, flavour):
    kept = logits[golden["positions"].long()]
    if "vocab_ids" in golden:
        kept = kept[:, golden["vocab_ids"].long()]
    top1 = logits.argmax(1) == golden[f"argmax_{flavour}"]
    return agreement(kept, golden[f"logits_{flavour}"], top1)
