"""Which tensors a model has, under their GGUF names, with their shapes and possible formats."""

from collections.abc import Iterator
from dataclasses import dataclass

from finback.core.config import V4, AttentionSpec, Config, LayerSpec
from finback.core.errors import ModelFileError
from finback.weights.formats import F16, F32, FORMATS, FP8_ROW, I32, Format

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
LAYER_PREFIX = "blk."
ENGRAM_TABLE = "engram_embd.weight"  # after a layer's prefix

_VECTOR_FORMATS = (F32, F16)
_MATRIX_FORMATS = tuple(fmt for fmt in FORMATS if fmt != I32)


@dataclass(frozen=True)
class TensorSpec:
    """What a file must hold under one name."""

    name: str
    shape: tuple[int, ...]  # row-major: [out, in], or [experts, out, in]
    formats: tuple[Format, ...]

    def check_format(self, name: str, found: Format) -> None:
        """Refuse a format that the tensor may not have. `name` is what its file calls it."""
        if found not in self.formats:
            raise ModelFileError(
                f"tensor {name} is stored as {found.name}, "
                f"and must be {' or '.join(fmt.name for fmt in self.formats)}"
            )


def stage_tensors(
    config: Config, layers: range, *, embedding: bool, head: bool
) -> Iterator[TensorSpec]:
    """The tensors that a stage with these parts needs, in the order of the forward pass."""
    if embedding:
        yield weight("token_embd", config.vocab, config.hidden_size)
    for layer in layers:
        for tensor in _layer(config, config.layer(layer)):
            yield TensorSpec(layer_prefix(layer) + tensor.name, tensor.shape, tensor.formats)
    if head:
        if config.architecture == V4:
            yield from _hyper_connection("output_hc", config, outputs=config.hc_mult, scales=1)
        yield weight("output_norm", config.hidden_size)
        yield weight("output", config.vocab, config.hidden_size)


def engram_tables(config: Config, layers: range) -> Iterator[TensorSpec]:
    """The Engram tables that these layers read. They never go to a device, as other tensors do."""
    if engram := config.engram:
        for table in engram.tables:
            if table.layer in layers:
                name = layer_prefix(table.layer) + ENGRAM_TABLE
                yield TensorSpec(name, (table.rows, engram.row_values), (FP8_ROW, *_MATRIX_FORMATS))


def layer_prefix(layer: int) -> str:
    """What the names of a layer's tensors start with."""
    return f"{LAYER_PREFIX}{layer}."


def weight(name: str, *shape: int) -> TensorSpec:
    """A vector or matrix that may have any format of its kind. `name` has no `.weight`."""
    formats = _VECTOR_FORMATS if len(shape) == 1 else _MATRIX_FORMATS
    return TensorSpec(f"{name}.weight", shape, formats)


def _layer(config: Config, spec: LayerSpec) -> Iterator[TensorSpec]:
    if config.engram and spec.engram:
        rows = len(spec.engram.primes) * config.engram.row_values
        yield weight("engram_kv", (config.hc_mult + 1) * config.hidden_size, rows)
        yield weight("engram_gate", config.hc_mult, config.hidden_size)
    yield from _attention(config, spec.attention)
    yield from _experts(config, spec)


def _hyper_connection(name: str, config: Config, outputs: int, scales: int) -> Iterator[TensorSpec]:
    yield weight(f"{name}_fn", outputs, config.hc_mult * config.hidden_size)
    yield weight(f"{name}_scale", scales)
    yield weight(f"{name}_base", outputs)


def _sublayer_input(name: str, config: Config) -> Iterator[TensorSpec]:
    outputs = config.hc_mult * (config.hc_mult + 2)  # pre, post and the mixing matrix
    yield from _hyper_connection(f"hc_{name}", config, outputs, scales=3)
    yield weight(f"{name}_norm", config.hidden_size)


def _compressor(name: str, config: Config, dim: int, spec: AttentionSpec) -> Iterator[TensorSpec]:
    columns = spec.groups_per_entry * dim
    yield weight(f"{name}_ape", spec.ratio, columns)
    yield weight(f"{name}_kv", columns, config.hidden_size)
    yield weight(f"{name}_gate", columns, config.hidden_size)
    yield weight(f"{name}_norm", dim)


def _shared_compressor(config: Config, spec: AttentionSpec) -> Iterator[TensorSpec]:
    """V4.1's compressor, whose entries also give the indexer's keys."""
    yield weight("attn_compressor_kv", config.head_dim, config.hidden_size)
    if spec.ratio > 1:
        yield weight("attn_compressor_gate", config.head_dim, config.hidden_size)
    yield weight("attn_compressor_norm", config.head_dim)
    yield weight("indexer.attn_k", config.index_dim, config.head_dim)
    yield weight("indexer.k_norm", config.index_dim)


def _attention(config: Config, spec: AttentionSpec) -> Iterator[TensorSpec]:
    all_heads, all_groups = config.heads * config.head_dim, config.out_groups * config.out_rank
    yield from _sublayer_input("attn", config)
    yield weight("attn_q_a", config.q_rank, config.hidden_size)
    yield weight("attn_q_a_norm", config.q_rank)
    yield weight("attn_q_b", all_heads, config.q_rank)
    yield weight("attn_kv", config.head_dim, config.hidden_size)
    yield weight("attn_kv_a_norm", config.head_dim)
    yield weight("attn_sinks", config.heads)
    yield weight("attn_output_a", all_groups, all_heads // config.out_groups)
    yield weight("attn_output_b", config.hidden_size, all_groups)
    if spec.has_compressor and config.architecture == V4:
        yield from _compressor("attn_compressor", config, config.head_dim, spec)
    elif spec.has_compressor:
        yield from _shared_compressor(config, spec)
    if spec.has_indexer:
        yield weight("indexer.attn_q_b", config.index_heads * config.index_dim, config.q_rank)
        yield weight("indexer.proj", config.index_heads, config.hidden_size)
        if config.architecture == V4:
            yield from _compressor("indexer_compressor", config, config.index_dim, spec)


def _experts(config: Config, spec: LayerSpec) -> Iterator[TensorSpec]:
    yield from _sublayer_input("ffn", config)
    yield weight("ffn_gate_inp", spec.experts, config.hidden_size)
    if spec.routing == "hash":
        yield TensorSpec("ffn_gate_tid2eid.weight", (config.vocab, config.experts_used), (I32,))
    else:
        yield TensorSpec("exp_probs_b.bias", (spec.experts,), _VECTOR_FORMATS)
    up, down = (config.expert_size, config.hidden_size), (config.hidden_size, config.expert_size)
    for name, shape in (("gate", up), ("up", up), ("down", down)):
        yield weight(f"ffn_{name}_exps", spec.experts, *shape)
        yield weight(f"ffn_{name}_shexp", *shape)
