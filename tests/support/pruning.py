"""REAP-compact copies of a GGUF, and ordinary files that must give the same answers."""

import gguf
import numpy as np

PER_EXPERT = ("ffn_gate_inp", "exp_probs_b", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


def reap_keys(keep, full):
    return {
        "reap.enabled": True,
        "reap.layout": "ds4-compact-v1",
        "reap.layer.expert_count": (full,) * len(keep),
        "reap.layer.keep_count": tuple(keep),
        "reap.layer.policy": tuple(1 if count == full else 2 for count in keep),
    }


def pruned_listing(metadata, tensors, keep):
    """The metadata and tensors of `gguf_files.listing`, with `keep` experts in each layer."""
    pruned = dict(tensors)
    for name, (format, shape) in tensors.items():
        layer, role = _place(name)
        if role in PER_EXPERT:
            pruned[name] = (format, (keep[layer], *shape[1:]))
    return metadata | reap_keys(keep, metadata["deepseek4.expert_count"]), pruned


def write_compact(source, target, keep, *, renumber=True):
    """Cut each layer to its first `keep` experts. Without `renumber`, hash tables stay whole."""

    def edit(role, data, count):
        if role == "ffn_gate_tid2eid" and renumber:
            return _table_within(data, count)
        return data[:count] if role in PER_EXPERT else data

    return _rewrite(source, target, keep, edit, compact=True)


def write_masked(source, target, keep):
    """Keep every expert, but let no router choose one beyond its layer's first `keep`."""

    def edit(role, data, count):
        if role == "ffn_gate_tid2eid":
            return _table_within(data, count)
        if role == "exp_probs_b":
            return np.where(np.arange(len(data)) < count, data, np.float32(-1e4))
        return data

    return _rewrite(source, target, keep, edit, compact=False)


def _table_within(table, count):
    if table.max() < count:
        return table
    order = np.random.default_rng(count).random((len(table), count)).argsort()
    return order[:, : table.shape[1]].astype(np.int32)


def _place(name):
    words = name.split(".")
    return (int(words[1]), words[2]) if words[0] == "blk" else (None, None)


def _rewrite(source, target, keep, edit, *, compact):
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, "deepseek4")
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    if compact:
        full = reader.fields["deepseek4.expert_count"].contents()
        for name, value in reap_keys(keep, full).items():
            stored = list(value) if isinstance(value, tuple) else value
            writer.add_key_value(name, stored, gguf.GGUFValueType.get_type(stored))
    for tensor in reader.tensors:
        layer, role = _place(tensor.name)
        data = tensor.data if layer is None else edit(role, tensor.data, keep[layer])
        writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
