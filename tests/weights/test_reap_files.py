"""Reading REAP-compact GGUFs, and refusing those whose counts of experts contradict each other."""

import re
from dataclasses import replace

import pytest

from finback.cli.main import main
from finback.core.errors import ModelFileError
from finback.weights.checkpoint import open_checkpoint
from finback.weights.drafters.opening import open_drafter
from finback.weights.drafters.schema import with_blocks
from finback.weights.identity import part_identities
from finback.weights.stand_ins import with_stand_ins
from finback.weights.synth.drafters import write_synthetic_drafter
from finback.weights.synth.presets import PRESETS
from support.gguf_files import listing, pack, write_hollow
from support.pruning import PER_EXPERT, pruned_listing, reap_keys, write_compact
from support.stages import open_stage

KEEP = (16, 9, 16, 12, 7, 6)


@pytest.fixture
def opened(tmp_path):
    def open_hollow(metadata, tensors):
        return open_checkpoint(write_hollow(tmp_path / "model.gguf", metadata, pack(tensors)))

    return open_hollow


def test_each_layer_has_the_experts_that_it_kept(opened):
    ordinary, pruned = opened(*listing()), opened(*pruned_listing(*listing(), KEEP))
    assert tuple(pruned.config.layer(index).experts for index in range(6)) == KEEP
    assert len(pruned.require_declared()) == len(pruned.tensors)
    assert pruned.expert_bytes(4) == ordinary.expert_bytes(4)


@pytest.mark.parametrize(
    "keys",
    [
        reap_keys((16,) * 6, 16),
        reap_keys(KEEP, 16) | {"reap.enabled": False},
        reap_keys(KEEP, 16) | {"reap.layout": "ds4-padded-v1"},
    ],
    ids=["all-kept", "disabled", "padded"],
)
def test_keys_that_remove_no_expert_leave_an_ordinary_model(opened, keys):
    metadata, tensors = listing()
    assert opened(metadata | keys, tensors).config == opened(metadata, tensors).config


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("reap.enabled", "yes"),
        ("reap.layout", "ds4-compact-v2"),
        ("reap.layer.policy", (1, 1, 1, 2, 3, 2)),
        ("reap.layer.keep_count", 12),
        ("reap.layer.keep_count", (12.0,) * 6),
        ("reap.layer.keep_count", KEEP[:5]),
        ("reap.layer.keep_count", (*KEEP[:5], 5)),
        ("reap.layer.keep_count", (17, *KEEP[1:])),
    ],
)
def test_a_key_that_cannot_be_followed_is_named(opened, key, value):
    metadata, tensors = pruned_listing(*listing(), KEEP)
    with pytest.raises(ModelFileError, match=re.escape(f"{key} is {value!r}, and finback needs")):
        opened(metadata | {key: value}, tensors)


@pytest.mark.parametrize("rows", [11, 16])
@pytest.mark.parametrize("role", PER_EXPERT)
def test_a_tensor_with_another_count_than_its_layers_is_named(opened, role, rows):
    metadata, tensors = pruned_listing(*listing(), KEEP)
    (name,) = (name for name in tensors if name.startswith(f"blk.3.{role}."))
    format, shape = tensors[name]
    checkpoint = opened(metadata, tensors | {name: (format, (rows, *shape[1:]))})
    cause = rf"{name} has the shape \[{rows}.*reap.layer.keep_count, call for \[12"
    with pytest.raises(ModelFileError, match=cause):
        checkpoint.require_declared()


def test_a_hash_table_that_names_a_lost_expert_is_refused(mini_q2, tmp_path, capsys):
    path = write_compact(mini_q2, tmp_path / "model.gguf", KEEP, renumber=False)
    cause = r"blk.1.ffn_gate_tid2eid.weight sends token \d+ to expert \d+, outside 0 to 8"
    with pytest.raises(ModelFileError, match=cause):
        open_stage(path)
    assert main(["check", str(path)]) == 1
    assert re.search(cause, capsys.readouterr().out)
    assert main(["check", str(write_compact(mini_q2, path, KEEP))]) == 0


def test_a_node_knows_the_counts_of_layers_that_it_does_not_hold(opened):
    def own_part(keep):
        metadata, tensors = pruned_listing(*listing(), keep)
        return opened(metadata, {n: t for n, t in tensors.items() if not n.startswith("blk.5.")})

    part = own_part(KEEP)
    assert [tensor.shape[0] for tensor in with_stand_ins(part).routed_experts(5)] == [6] * 3
    ours = part_identities(part)
    theirs = part_identities(own_part((*KEEP[:5], 8)))
    assert [name for name in ours if ours[name] != theirs[name]] == ["the hyper-parameters"]


@pytest.mark.parametrize("experts", [8, 16, 24])
def test_a_drafter_has_its_own_count(opened, tmp_path, experts):
    pruned, path = opened(*pruned_listing(*listing(), KEEP)), tmp_path / "drafter.gguf"
    write_synthetic_drafter(path, replace(PRESETS["mini"], experts=experts), "dspark")
    drafter = open_drafter(path, pruned)
    config = drafter.checkpoint.config
    assert config.expert_counts() == [*KEEP, experts, experts, experts]
    # Equal configurations let the drafter share the model's kernels.
    assert (config == with_blocks(pruned.config, drafter.design)) == (experts == 16)
