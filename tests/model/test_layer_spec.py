"""The description of each layer, and what follows from it."""

from dataclasses import astuple, replace

import pytest

from finback.model.kv_layout import layers_by_ratio
from finback.weights.checkpoint import open_checkpoint


@pytest.fixture
def config(mini_q2):
    return open_checkpoint(mini_q2).config


def test_layers_attend_and_route_as_deepseeks_do(config):
    specs = [config.layer(index) for index in range(config.layers)]
    window, csa, hca = (0, False, False), (4, True, True), (128, False, False)
    assert [astuple(spec.attention)[:3] for spec in specs] == [window, window, csa, hca, csa, hca]
    assert [spec.routing for spec in specs] == ["hash"] * 3 + ["top_k"] * 3


def test_each_layer_has_its_own_swiglu_limits(config):
    config = replace(config, layers=2, expert_limits=(1.0, 2.0), shared_limits=(3.0, 4.0))
    assert (config.layer(1).expert_limit, config.layer(1).shared_limit) == (2.0, 4.0)


def test_saved_kv_holds_layers_by_ascending_ratio_and_then_in_order(config):
    with_drafter = config.with_window_layers(2)
    assert layers_by_ratio(with_drafter, range(3, 8)) == [[6, 7], [4], [3, 5]]
