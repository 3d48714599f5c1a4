"""The ranks' shards of a tensor are the tensor, cut where the forward pass expects it."""

import numpy as np
import pytest

from finback.core.errors import OptionError
from finback.core.placement import Shard
from finback.weights.checkpoint import open_checkpoint
from finback.weights.shards import shard_config, shard_tensor
from finback.weights.synth.presets import Preset
from finback.weights.tensors import TensorReader
from support.layouts import random_model, write_official

DIVIDED = {"attn_q_b", "attn_sinks", "attn_output_a", "attn_output_b", "output"} | {
    f"ffn_{part}_{kind}" for part in ("gate", "up", "down") for kind in ("exps", "shexp")
}


def check_shards(path, ranks):
    checkpoint, divided = open_checkpoint(path), set()
    with TensorReader() as reader:
        for tensor in checkpoint.require(range(2, 3), embedding=True, head=True):
            shards = [shard_tensor(checkpoint, tensor, Shard(r, ranks)) for r in range(ranks)]
            if all(shard == tensor for shard in shards):
                continue
            divided.add(tensor.name.removeprefix("blk.2.").removesuffix(".weight"))
            rows = [reader.read(shard).reshape(shard.shape[0], -1) for shard in shards]
            by_columns = shards[0].shape[0] == tensor.shape[0]
            joined = np.concatenate(rows, axis=int(by_columns))
            assert np.array_equal(joined.ravel(), reader.read(tensor)), tensor.name
            assert np.array_equal(reader.read(shards[-1], 3), rows[-1].ravel()[3:]), tensor.name
    assert divided == DIVIDED


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_files_shards_add_up(mini_q2, ranks):
    check_shards(mini_q2, ranks)


def test_converted_tensors_shards_add_up(tmp_path):
    """Its shared expert's three blocks do not divide evenly."""
    sizes = {"hidden_size": 128, "q_rank": 128, "out_rank": 128, "expert_size": 384}
    counts = {"layers": 3, "vocab": 384, "heads": 2, "out_groups": 2, "index_heads": 2}
    check_shards(write_official(tmp_path, random_model(Preset(experts=8, **sizes, **counts))), 2)


@pytest.mark.parametrize("count", [8, 9, 18, 163, 256])
def test_parts_cover_a_count_and_the_first_is_largest(count):
    parts = [Shard(rank, 8).of(count) for rank in range(8)]
    assert [index for part in parts for index in part] == list(range(count))
    assert {len(parts[0]) - len(part) for part in parts} <= {0, 1}


def test_too_many_ranks_are_refused(mini_q2):
    with pytest.raises(OptionError, match=r"--tensor-parallel 8 .* it has 4 output groups"):
        shard_config(open_checkpoint(mini_q2).config, Shard(0, 8))
