"""Saving and restoring state without an engine."""

from dataclasses import replace

import numpy as np

from finback.core.saved_kv import PageContents, Restore
from support.stages import span


def saved_by(stage, asking):
    return stage.step([asking]).result()[0].saved


def restoring(saved, following):
    """`saved` must hold every page before the span."""
    contents = PageContents(following.pages[: following.start // 128], saved.pages)
    return replace(following, restore=Restore([contents], saved.snapshot))


def resumed(stage, saved, tokens, **where):
    following = span(tokens, 128 * len(saved.pages[0]), wants_logits=True, **where)
    return stage.step([restoring(saved, following)]).result()[0].logits


def assert_same(layers, expected):
    assert layers.keys() == expected.keys()
    assert [n for n in layers if not np.array_equal(layers[n], expected[n])] == []


def rings(stage):
    tails = [ring for part in _poolings(stage) for ring in (part.values, part.gates)]
    return [state.window for _, state in stage._runner._model.layers] + tails


def poison(stage):
    """Fills a local stage's rings and pages with NaN, as a sequence that went wrong might."""
    with stage.lane.current():
        for ring in rings(stage):
            ring.fill_(np.nan)
        for part in _poolings(stage):
            part.paged.values.fill_(255)
            part.paged.exponents.fill_(255)


def _poolings(stage):
    states = [state for _, state in stage._runner._model.layers]
    return [part for state in states for part in (state.compressed_kv, state.keys) if part]
