"""Fingerprints of weights, for bytes that leave the process and are used later.

A fingerprint tells apart models, quantisations and fine-tunes, down to a single replaced expert,
and does not depend on where the file or its tensors lie. It samples, so it is no check for damage.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from finback.core.config import Config
from finback.core.saved_kv import STATE_FORMAT
from finback.weights.checkpoint import Checkpoint
from finback.weights.convert.decoding import Decoded
from finback.weights.drafters.schema import Design, DrafterWeights
from finback.weights.formats import F32, IQ1_M, IQ1_S, IQ4_NL, Q6_K, Q8_0
from finback.weights.tensors import Extent, TensorInfo, TensorReader

SAMPLE_BYTES = 256
SAMPLES_PER_TENSOR = 8  # a stack of experts has one sample for each expert instead

# What these types were decoded to before they had kernels, in a tensor of over 2**24 values.
_FIRST_DECODED_TO = {IQ1_S: Q6_K, IQ1_M: Q6_K, IQ4_NL: Q8_0}

_CONFIG, _EMBEDDING, _HEAD = "the hyper-parameters", "the embedding", "the head"


def layer_identity(checkpoint: Checkpoint, layer: int) -> str:
    """The fingerprint of one layer's weights."""
    return _part_identity(checkpoint, range(layer, layer + 1), embedding=False, head=False)


def part_identities(checkpoint: Checkpoint) -> dict[str, str]:
    """Fingerprints of the hyper-parameters and of each part held, by names fit for messages."""
    parts = {_EMBEDDING: (range(0), True, False), _HEAD: (range(0), False, True)}
    for layer in range(checkpoint.config.layers):
        parts[_layer_name(layer)] = (range(layer, layer + 1), False, False)
    return {_CONFIG: _identity([], _config_text(checkpoint.config))} | {
        name: _part_identity(checkpoint, layers, embedding=embedding, head=head)
        for name, (layers, embedding, head) in parts.items()
        if checkpoint.holds(layers, embedding=embedding, head=head)
    }


def layers_in(identities: Mapping[str, str], layers: int) -> frozenset[int]:
    """Those of a model's `layers` that the files with these `part_identities` hold."""
    return frozenset(layer for layer in range(layers) if _layer_name(layer) in identities)


def has_head(identities: Mapping[str, str]) -> bool:
    """Whether the files with these `part_identities` hold the output head."""
    return _HEAD in identities


def drafter_identity(drafter: DrafterWeights) -> str:
    """The fingerprint of a drafter's design and weights."""
    return _identity(list(drafter.checkpoint.tensors.values()), _design_text(drafter.design))


def kv_cache_keys(
    identities: Mapping[str, str],
    layers: int,
    *,
    roundings: bool,
    link_bits: int = 32,
    drafter: DrafterWeights | None = None,
) -> tuple[str, ...]:
    """Each layer's cache key: a digest of all that decides its saved KV, earlier layers included.

    The backend is no part of it: all store the same form, and agree as closely as two chunk sizes.
    `link_bits` is, because a lossy mode must not reach a later run that did not ask for it.
    """
    first = f"{STATE_FORMAT} {roundings} {identities[_CONFIG]} {identities[_EMBEDDING]}"
    if link_bits != 32:
        first += f" {link_bits}"
    digest, keys = hashlib.blake2b(first.encode(), digest_size=16), []
    parts = [identities[_layer_name(layer)] for layer in range(layers)]
    if drafter:
        parts += [drafter_identity(drafter)] * len(drafter.design.layers)
    for part in parts:
        digest.update(part.encode())
        keys.append(digest.hexdigest())
    return tuple(keys)


def _part_identity(checkpoint: Checkpoint, layers: range, *, embedding: bool, head: bool) -> str:
    tensors = checkpoint.require(layers, embedding=embedding, head=head)
    return _identity(tensors + checkpoint.require_tables(layers))


def _config_text(config: Config) -> str:
    """The hyper-parameters as users' disk caches are keyed by them. This text must never change."""
    fields: dict[str, object] = {
        "layers": config.layers,
        "width": config.hidden_size,
        "vocab": config.vocab,
        "max_context": config.max_context,
        "norm_eps": config.norm_eps,
        "streams": config.hc_mult,
        "sinkhorn_rounds": config.sinkhorn_rounds,
        "hc_eps": config.hc_eps,
        "heads": config.heads,
        "head_dim": config.head_dim,
        "rope_dim": config.rope_dim,
        "q_rank": config.q_rank,
        "out_rank": config.out_rank,
        "out_groups": config.out_groups,
        "window": config.window,
        "ratios": config.ratios,
        "index_heads": config.index_heads,
        "index_dim": config.index_dim,
        "index_top_k": config.index_top_k,
        "rope_base": config.rope_base,
        "compress_rope_base": config.compress_rope_base,
        "yarn_factor": config.yarn_factor,
        "yarn_context": config.yarn_context,
        "yarn_beta_fast": config.yarn_beta_fast,
        "yarn_beta_slow": config.yarn_beta_slow,
        "experts": config.experts,
        "experts_used": config.experts_used,
        "expert_width": config.expert_size,
        "hash_layers": config.hash_layers,
        "route_scale": config.route_scale,
        "expert_limits": config.expert_limits,
        "shared_limits": config.shared_limits,
    }
    if config.kept_experts:  # only then, so that every other model keeps its keys
        fields["kept_experts"] = config.kept_experts
    if sharing := config.sharing:
        fields["sharing"] = sharing.kv_sources, sharing.index_sources, sharing.candidate_blocks
    if engram := config.engram:
        tables = [(table.layer, table.multipliers, table.primes) for table in engram.tables]
        fields["engram"] = tables, engram.row_values, engram.pad_class, engram.token_map
    return _record_text("Config", fields)


def _design_text(design: Design) -> str:
    """A drafter's design as users' disk caches are keyed by it. This text must never change."""
    fields = {
        "kind": design.kind,
        "layers": design.layers,
        "block_size": design.block_size,
        "noise_token": design.noise_token,
        "taps": design.taps,
        "markov_rank": design.markov_rank,
    }
    return _record_text("Design", fields)


def _record_text(title: str, fields: Mapping[str, object]) -> str:
    return f"{title}({', '.join(f'{name}={value!r}' for name, value in fields.items())})"


def _layer_name(layer: int) -> str:
    return f"layer {layer}"


def _identity(tensors: list[TensorInfo], prefix: str = "") -> str:
    digest = hashlib.blake2b(prefix.encode(), digest_size=16)
    with TensorReader() as files:
        for tensor in map(_as_first_keyed, tensors):
            digest.update(f"{tensor.name} {tensor.format.name} {tensor.shape}\n".encode())
            digest.update(files.sample(tensor, _sample_ranges(tensor)))
    return digest.hexdigest()


def _as_first_keyed(tensor: TensorInfo) -> TensorInfo:
    """The tensor as users' disk caches are keyed by it, though its type has gained a kernel."""
    match tensor.sources:
        case [Extent() as blocks] if tensor.format in _FIRST_DECODED_TO:
            fmt = _FIRST_DECODED_TO[tensor.format] if math.prod(tensor.shape) > 2**24 else F32
            return replace(tensor, format=fmt, sources=(Decoded(blocks, tensor.format, fmt),))
    return tensor


def _sample_ranges(tensor: TensorInfo) -> Iterator[tuple[int, int]]:
    """The byte ranges to sample: the middle of each expert, or of each of a few equal parts."""
    parts = tensor.shape[0] if len(tensor.shape) == 3 else SAMPLES_PER_TENSOR
    if tensor.nbytes <= parts * SAMPLE_BYTES:
        yield 0, tensor.nbytes
        return
    stride = tensor.nbytes // parts
    for part in range(parts):
        yield part * stride + (stride - SAMPLE_BYTES) // 2, SAMPLE_BYTES
