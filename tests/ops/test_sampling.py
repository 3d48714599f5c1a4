"""Samples follow the filtered distribution, and the kernel samples what the reference does."""

import itertools
import math

import pytest
import torch

from finback.ops.operands import SamplingBatch
from finback.ops.reference.sampling import sample
from support.twins import cases

PROBABILITIES = [0.1, 0.4, 0.05, 0.25, 0.2]

with_twins = pytest.mark.parametrize(("twins", "seeds"), cases([1], [40], [8]), indirect=["twins"])


def sampling_batch(rows, device="cpu"):
    """Builds a `SamplingBatch` from rows of (temperature, top_k, top_p, min_p, position, seed)."""
    integers = [(top_k, position, seed, -seed) for _, top_k, _, _, position, seed in rows]
    floats = [(temperature, top_p, min_p, 0) for temperature, _, top_p, min_p, _, _ in rows]
    return SamplingBatch(
        torch.tensor(integers, dtype=torch.int32, device=device),
        torch.tensor(floats, dtype=torch.float32, device=device),
    )


@pytest.mark.parametrize("varies", ["position", "seed"])
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ((1, 0, 1, 0), PROBABILITIES),
        ((0.5, 0, 1, 0), [p * p for p in PROBABILITIES]),
        ((0, 0, 1, 0), [0, 1, 0, 0, 0]),
        ((1, 2, 1, 0), [0, 0.4, 0, 0.25, 0]),
        ((1, 0, 0.7, 0), [0, 0.4, 0, 0.25, 0.2]),
        ((1, 0, 0, 0), [0, 1, 0, 0, 0]),
        ((1, 3, 0.7, 0), [0, 0.4, 0, 0.25, 0]),
        ((1, 0, 1, 0.2), [0.1, 0.4, 0, 0.25, 0.2]),
    ],
)
def test_distribution(options, weights, varies):
    count = 600
    keys = [(n, 7) if varies == "position" else (7, n) for n in range(count)]
    logits = torch.tensor(PROBABILITIES, device="cpu").log().expand(count, -1)
    found = sample(logits, sampling_batch([(*options, *key) for key in keys])).bincount(minlength=5)
    for seen, weight in zip(found.tolist(), weights, strict=True):
        probability = weight / sum(weights)
        assert abs(seen - count * probability) <= 3.5 * math.sqrt(
            count * probability * (1 - probability)
        )


@with_twins
def test_kernel_samples_the_same_tokens(twins, seeds):
    options = [
        (0, 0, 1, 0), (1, 0, 1, 0), (5, 3, 1, 0), (2, 0, 0.05, 0), (1, 0, 0, 0),
        (5, 0, 1, 0.7), (3, 50, 0.3, 0.01), (1e-20, 0, 1, 0),
    ]  # fmt: skip
    rows = [(*each, 1000 + seed, seed) for each, seed in itertools.product(options, range(seeds))]
    operands = (2 * twins.normal(len(rows), twins.config.vocab), sampling_batch(rows, twins.device))
    assert twins.kernels.sample(*operands).tolist() == twins.reference.sample(*operands).tolist()


@with_twins
def test_broken_logits_give_no_token(twins, seeds):
    logits = twins.normal(4, twins.config.vocab)
    logits[0, 5] = math.nan
    logits[1, -1] = math.inf
    logits[2, 0] = -math.inf
    logits[3, [70, 8200]] = 9
    greedy = sampling_batch([(0, 0, 1, 0, 0, 0)] * 4, twins.device)
    for ops in (twins.kernels, twins.reference):
        assert ops.sample(logits, greedy).tolist() == [-1, -1, -1, 70]
    filtered = sampling_batch([(1, 5, 0.5, 0, 0, 0)] * 3, twins.device)
    assert twins.kernels.sample(logits[:3], filtered).tolist() == [-1, -1, -1]


@with_twins
@pytest.mark.parametrize("shape", ["flat", "peaked", "tied", "masked"])
def test_filters_reject_the_best_scores_as_the_reference_does(twins, seeds, shape):
    """Strict filters send the sample far down its chain of records, and ties stay together."""
    options = [(1, 0, 0.95, 0), (1, 0, 0.3, 0), (1, 0, 0.002, 0), (9, 40, 1, 0), (9, 40, 0.6, 0)]
    rows = [(*each, seed, n) for n, each in enumerate(options) for seed in range(seeds)]
    logits = twins.normal(len(rows), twins.config.vocab)
    if shape == "flat":
        logits /= 10
    elif shape == "peaked":  # as in a real vocabulary, the likely tokens are neighbours
        logits[:, :12] += 12
    elif shape == "tied":
        logits = logits.round()
    else:
        logits[:, : twins.config.vocab - 30] = -1e30
    operands = (logits, sampling_batch(rows, twins.device))
    assert twins.kernels.sample(*operands).tolist() == twins.reference.sample(*operands).tolist()
