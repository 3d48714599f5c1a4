"""`V41Ops` on the CPU. The ops that both architectures have differ only by their constants."""

import torch
from torch import Tensor

from finback.core.config import Config
from finback.ops.cpu import engram, indexer, kv_entries
from finback.ops.cpu.backend import CpuOps
from finback.ops.cpu.launcher import Kernel
from finback.ops.cpu.matrices import empty
from finback.ops.kv_format import KVBytes, compressed_kv_bytes, index_key_bytes
from finback.ops.operands import NgramHash, PagedKV, Recent, Step
from finback.ops.reference.engram import GATE_FLOOR


class CpuV41Ops(CpuOps):
    """The `cpu` backend's ops for V4.1. `ops.interface` gives each method's contract."""

    def pool(self, values: Recent, gates: Recent, ratio: int, step: Step) -> Tensor:
        num_tokens, width = len(values.fresh), self._config.head_dim
        out = empty(num_tokens, width)
        self._pool(num_tokens, 50 * width, values, gates, ratio, step, out)
        return out

    def encode_kv(self, x: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        return _encode(self._encode_kv, self._kv_bytes, x, gain, cos_sin)

    def encode_keys(self, x: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
        return _encode(self._encode_keys, self._key_bytes, x, gain, cos_sin)

    def store_entries(self, entries: Tensor, paged: PagedKV, step: Step) -> None:
        size = KVBytes(paged.values.shape[2], paged.exponents.shape[2])
        self._store_entry[size](len(entries), sum(size), entries, paged, step)

    def indexer_candidates(
        self, queries: Tensor, weights: Tensor, cos_sin: Tensor, keys: PagedKV, step: Step
    ) -> tuple[Tensor, Tensor]:
        assert self._config.sharing is not None
        picked = empty(len(queries), self._config.sharing.candidate_blocks, dtype=torch.int32)

        def pick(num_tokens: int, work: int, *scored: object) -> None:
            self._select_candidates(num_tokens, work, *scored, picked)

        return self._choose(queries, weights, cos_sin, keys, step, then=pick), picked

    def indexer_topk_among(
        self,
        queries: Tensor,
        weights: Tensor,
        cos_sin: Tensor,
        keys: PagedKV,
        step: Step,
        candidates: Tensor,
    ) -> Tensor:
        return self._choose(queries, weights, cos_sin, keys, step, candidates=candidates)

    def engram_rows(self, tokens: Recent, ngram_hash: NgramHash, step: Step) -> Tensor:
        num_tokens, columns = len(tokens.fresh), len(ngram_hash.primes)
        rows = empty(num_tokens, columns, dtype=torch.int32)
        classes = (ngram_hash.token_map, len(ngram_hash.token_map), ngram_hash.pad_class)
        factors = (ngram_hash.multipliers, len(ngram_hash.multipliers))
        table = (ngram_hash.primes, ngram_hash.offsets, columns)
        self._hash_ngrams(num_tokens, 50 * columns, tokens, *classes, *factors, *table, step, rows)
        return rows

    def engram_gate(self, hidden: Tensor, kv: Tensor, gain: Tensor) -> Tensor:
        hidden = hidden.contiguous()
        num_tokens, hc_mult, width = hidden.shape
        self._add_gated(num_tokens * hc_mult, 8 * width, hidden, kv, gain)
        return hidden

    def as_input(self, x: Tensor) -> Tensor:
        return x

    def _declare_own_kernels(self, config: Config) -> None:
        assert config.sharing is not None
        kernel, blocks = self.launcher.kernel, config.sharing.candidate_blocks
        self._kv_bytes = compressed_kv_bytes(config, True)
        self._key_bytes = index_key_bytes(config, True)
        self._pool = kernel(kv_entries.pool, width=config.head_dim)
        self._encode_kv = kernel(kv_entries.encode, config=config, keys=False)
        self._encode_keys = kernel(kv_entries.encode, config=config, keys=True)
        self._store_entry = {
            size: kernel(kv_entries.store_entry, size=size)
            for size in (self._kv_bytes, self._key_bytes)
        }
        self._select_candidates = kernel(indexer.select_candidates, count=blocks)
        self._hash_ngrams = kernel(engram.hash_ngrams)
        self._add_gated = kernel(engram.add_gated, config=config, floor=GATE_FLOOR)


def _encode(kernel: Kernel, size: KVBytes, x: Tensor, gain: Tensor, cos_sin: Tensor) -> Tensor:
    num_tokens, width = x.shape
    out = empty(num_tokens, sum(size), dtype=torch.uint8)
    kernel(num_tokens, 50 * width, x, gain, cos_sin, out)
    return out
