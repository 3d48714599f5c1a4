import hashlib
import shutil
from dataclasses import replace

from finback.weights.checkpoint import open_checkpoint
from finback.weights.formats import IQ4_NL
from finback.weights.gguf.header import read_header
from finback.weights.gguf.metadata import read_config
from finback.weights.identity import kv_cache_keys, layer_identity, part_identities
from finback.weights.synth import MIXES, PRESETS
from finback.weights.synth.presets import describe
from finback.weights.synth.recipes import recipes
from support.gguf_files import pack, write_hollow


def identities(path):
    checkpoint = open_checkpoint(path)
    return [layer_identity(checkpoint, layer) for layer in range(checkpoint.config.layers)]


def test_layers_and_mixes_differ(mini_q2, mini_q4):
    assert len({*identities(mini_q2), *identities(mini_q4)}) == 12


def test_replacing_any_one_expert_or_tensor_changes_only_its_layer(mini_q2, tmp_path):
    path = shutil.copy(mini_q2, tmp_path / "copy.gguf")
    before = identities(path)
    assert before == identities(mini_q2)
    checkpoint, seen = open_checkpoint(path), {before[2]}
    with path.open("r+b", buffering=0) as file:
        for tensor in checkpoint.require(range(2, 3), embedding=False, head=False):
            parts = tensor.shape[0] if len(tensor.shape) == 3 else 1
            file.seek(tensor.offset)
            for _ in range(parts):
                file.write(bytes(tensor.nbytes // parts))
                identity = layer_identity(checkpoint, 2)
                assert identity not in seen, tensor.name
                seen.add(identity)
    after = identities(path)
    assert [layer for layer in range(6) if after[layer] != before[layer]] == [2]


def keys(checkpoint, roundings=True, **options):
    layers = checkpoint.config.layers
    return kv_cache_keys(part_identities(checkpoint), layers, roundings=roundings, **options)


def test_a_state_key_covers_all_that_comes_before_its_layer_and_nothing_after(mini_q2, tmp_path):
    path = shutil.copy(mini_q2, tmp_path / "copy.gguf")
    checkpoint = open_checkpoint(path)

    def layers_changed_by_zeroing(name, share=1):
        before, tensor = keys(checkpoint), checkpoint.tensors[name]
        with path.open("r+b") as file:
            file.seek(tensor.offset)
            file.write(bytes(tensor.nbytes // share))
        return [layer for layer, key in enumerate(keys(checkpoint)) if key != before[layer]]

    assert keys(checkpoint) == keys(open_checkpoint(mini_q2))
    assert layers_changed_by_zeroing("output.weight") == []
    assert layers_changed_by_zeroing("blk.3.ffn_up_exps.weight", share=16) == [3, 4, 5]
    assert layers_changed_by_zeroing("token_embd.weight") == list(range(6))
    other = replace(checkpoint, config=replace(checkpoint.config, rope_base=5e4))
    assert len({*keys(checkpoint), *keys(other), *keys(checkpoint, roundings=False)}) == 18
    assert not {*keys(checkpoint)} & {*keys(checkpoint, link_bits=16)}


def test_types_that_have_gained_kernels_keep_the_identity_that_release_0_1_gave(tmp_path):
    preset = replace(PRESETS["mini"], layers=1, expert_size=2304)
    metadata = describe(preset, MIXES["iq1"])
    listed = recipes(read_config(metadata, preset.vocab), MIXES["iq1"])
    tensors = {r.name: (IQ4_NL if "up_exps" in r.name else r.format, r.shape) for r in listed}
    path = write_hollow(tmp_path / "model.gguf", metadata, pack(tensors))
    with path.open("r+b") as file:
        start = file.seek(read_header(path).data_start)
        file.write(hashlib.shake_128().digest(path.stat().st_size - start))
    assert layer_identity(open_checkpoint(path), 0) == "f312ece59943728c3df11ee8a4615b04"
