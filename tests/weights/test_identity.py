import shutil

from finback.weights.checkpoint import open_checkpoint
from finback.weights.identity import layer_identity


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
