"""V4.1 against other people's implementations: its logits, and what it chose on the way."""

import pytest
import torch

from finback.ops.reference.backend import ReferenceOps
from support.golden import (
    F32_PLAIN,
    V41_F32_ROUNDED,
    V41_FIRST_POSITIONS,
    against_golden,
    load_golden,
)
from support.stages import logits_of, open_stage, span

CHUNKS = [
    None,
    pytest.param(128, marks=pytest.mark.long),
    pytest.param(7, marks=pytest.mark.slow),
    pytest.param(1, marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def golden():
    return load_golden("v41-mini")


class Recording:
    """Ops that keep what some of them returned."""

    def __init__(self, ops):
        self.ops, self.rows, self.chosen = ops, [], []

    def __getattr__(self, name):
        def call(*args, **options):
            result = getattr(self.ops, name)(*args, **options)
            if name == "engram_rows":
                self.rows.append(result)
            elif name.startswith("indexer_"):
                self.chosen.append(result[0] if isinstance(result, tuple) else result)
            return result

        return call


def by_call(results, calls):
    """Joins the chunks of each of a step's so many calls."""
    return [torch.cat(results[call::calls]) for call in range(calls)]


@pytest.mark.parametrize("chunk", CHUNKS)
def test_without_roundings_it_has_the_goldens_logits_rows_and_choices(
    v41_mini, golden, decode_once, chunk
):
    with open_stage(v41_mini, ctx=700, roundings=False) as stage:
        recording = Recording(stage.runner.model.ops)
        with stage.runner.through(recording):
            logits = logits_of(stage, golden["tokens"].tolist(), chunk)
    found = against_golden(logits, golden, "plain")
    print(found)
    assert found.within(F32_PLAIN)
    assert torch.equal(torch.stack(by_call(recording.rows, 2), dim=1), golden["engram_rows"])
    chosen = torch.stack(by_call(recording.chosen, 4))[:, golden["positions"].long()]
    listed = golden["chosen_plain"] >= 0
    assert torch.equal(chosen[listed], golden["chosen_plain"][listed])


@pytest.mark.parametrize("chunk", CHUNKS)
def test_with_roundings_it_has_the_goldens_logits(v41_mini, golden, decode_once, chunk):
    with open_stage(v41_mini, ctx=700) as stage:
        logits = logits_of(stage, golden["tokens"].tolist(), chunk)
    found = against_golden(logits, golden, "rounded")
    print(found)
    assert found.within(V41_F32_ROUNDED)


def test_the_first_positions_show_that_each_rounding_is_the_goldens(
    v41_mini, golden, decode_once, monkeypatch
):
    """Until a rounding first flips, two correct implementations agree closely.

    One window value at position 2 lies within two ulps of a tie, so ties are tried both ways.
    """
    early = golden["positions"] <= 8
    expected, window_kv, medians = golden["logits_rounded"][early], ReferenceOps.window_kv, []
    with open_stage(v41_mini, ctx=128) as stage:
        for nudge in (1, 1 - 5e-7, 1 + 5e-7):

            def nudged(ops, kv, gain, cos_sin, nudge=nudge):
                return window_kv(ops, kv, gain * nudge, cos_sin)

            monkeypatch.setattr(ReferenceOps, "window_kv", nudged)
            logits = logits_of(stage, golden["tokens"][:9].tolist())
            errors = (logits[golden["positions"][early].long()] - expected).norm(dim=1)
            medians.append((errors / expected.norm(dim=1)).median().item())
    print(medians)
    assert min(medians) <= V41_FIRST_POSITIONS


@pytest.mark.parametrize("cut", [2, 5])
def test_a_cut_carries_the_goldens_streams_and_their_weights(v41_mini, golden, cut):
    with open_stage(v41_mini, ctx=700, layers=range(cut), roundings=False) as stage:
        rows = stage.step([span(golden["tokens"].tolist())]).hidden.values
    rows = rows[golden["stream_positions"].long()]
    close = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(rows[:, :1024], golden["streams_plain"][cut - 1].flatten(1), **close)
    torch.testing.assert_close(rows[:, 1024:1028], golden["pre_plain"][cut - 1], **close)
