"""V4.1's forward pass of a range of layers: Engram in a few, then attention, then MoE.

A sub-layer's input is mixed from the copies by the weights `pre` that the sub-layer before it
found. They start as (1, 0, 0, 0), and the last ones mix the head's input.

A step that skips the decoder ends where that starts, once it has made the decoder's compressed KV.

Nothing here reads a device value on the host, so a stage can capture it in a CUDA graph.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from finback.core.batch import PAGE_TOKENS
from finback.core.config import V4, Config, Sharing
from finback.core.pausable import Pausable
from finback.model.cuts import Carried, carried
from finback.model.forward import HiddenStates, Transformer
from finback.model.mhc import Mhc
from finback.model.v41.attention import Shared, attention, compress
from finback.model.v41.engram import add_engram, request_rows
from finback.ops.interface import V41Ops
from finback.ops.operands import Interleaving, Residual, Step


@dataclass(frozen=True, kw_only=True)
class V41Transformer(Transformer):
    """The part of V4.1 that one stage holds."""

    ops: V41Ops
    # What crosses the cuts before and after its layers, unless the model starts or ends there.
    inbound: Carried | None = None
    outbound: Carried | None = None
    decoder: range = range(0)  # the model's, as in `Config`

    def forward_by_layer(
        self, hidden: HiddenStates, step: Step, taps: Container[int]
    ) -> Pausable[tuple[HiddenStates, list[Tensor]]]:
        """Run `forward` with a pause after each layer.

        It also returns the mean mHC copy, f32 [T, D], that enters each layer in `taps`.
        """
        tapped: list[Tensor] = []
        if not self.layers:  # The stage has only the head.
            return hidden, tapped
        ops = self.ops
        rows = {
            layer.index: request_rows(ops, layer.engram, cache, step)
            for layer, cache in self.layers
            if layer.engram
        }
        mhc, shared = self._enter(hidden, step)
        cos_sin = self.rope.cos_sin(step.places[:, 0])
        for layer, cache in self.layers:
            angles = cos_sin[layer.spec.attention.ratio]
            if layer.engram:
                add_engram(ops, mhc, layer.engram, rows.pop(layer.index))
            if step.skips_decoder and layer.index in self.decoder:
                if layer.spec.starts_decoder:
                    x = mhc.read(layer.hc_attn)
                    compress(ops, x, layer.attention, cache, shared, angles, step)
                return self._leave_early(mhc, shared), tapped
            if layer.index in taps:
                tapped.append(mhc.settle().mean(1))
            layer.routed.prepare(layer.router, self._for_offload(layer.index, step))

            attend = partial(
                attention, ops, layer=layer, cache=cache, shared=shared, cos_sin=angles, step=step
            )
            mhc.through(layer.hc_attn, attend)
            mhc.through(layer.hc_ffn, self._experts(layer, mhc, step))
            yield
        return self._leave(mhc, shared), tapped

    def logits(self, hidden: HiddenStates) -> Tensor:
        """The head's logits for the mixed copies [tokens, D], as f32 [tokens, vocab]."""
        assert self.head is not None
        assert isinstance(self.head.norm, Tensor)
        x = self.ops.rms_norm(hidden.values, self.head.norm)
        return self.ranks.all_gather(self.ops.linear(x, self.head.output))

    def specified(self, hidden: HiddenStates) -> Tensor:
        """Leave out the indexers' lists, whose ends are unspecified."""
        if (parts := self.outbound) is None:
            return hidden.values
        return hidden.values[:, : sum(parts) - parts.top_k - parts.candidates]

    def _enter(self, hidden: HiddenStates, step: Step) -> tuple[Mhc, Shared]:
        """Take up the embeddings, or all that the layers before the cut have left."""
        values, shared = hidden.values, Shared()
        if self.inbound is None:
            pre = values.new_zeros(values.shape[:2])
            pre[:, 0] = 1
            return Mhc(self.ops, self.ranks, Residual(values, pre=pre)), shared

        copies, pre, kv, keys, top_k, candidates = values.split_with_sizes(self.inbound, dim=1)
        if self.inbound.kv:
            assert self.kv_cache.mirrored is not None
            shared.source = self.kv_cache.layers[self.kv_cache.mirrored]
            shared.kv, shared.keys = (_own_copy(part).view(torch.uint8) for part in (kv, keys))
            shared.store_entries(self.ops, step)
            # Kernels index memory with these, and they may have come from another process.
            first, _ = self.layers[0]
            entries = step.page_table.shape[1] * PAGE_TOKENS // first.spec.attention.ratio
            shared.top_k = top_k.view(torch.int32).clamp(0, entries - 1)
            blocks = entries // Sharing.block_entries
            shared.candidates = candidates.view(torch.int32).clamp(0, blocks - 1)
        copies = _own_copy(copies).view(len(values), self.inbound.pre, -1)
        return Mhc(self.ops, self.ranks, Residual(copies, pre=_own_copy(pre))), shared

    def _leave(self, mhc: Mhc, shared: Shared) -> HiddenStates:
        """Mix the copies for the head, or pack all that the layers after the cut need."""
        copies, pre = mhc.settle(), mhc.residual.pre
        assert pre is not None
        if self.outbound is None:  # in place, since no plan has room for a second set of copies
            return HiddenStates(copies.mul_(pre[..., None]).sum(1))
        parts = copies.flatten(1), pre, shared.kv, shared.keys, shared.top_k, shared.candidates
        wanted = [part for part, words in zip(parts, self.outbound, strict=True) if words]
        return HiddenStates(torch.cat([_as_words(part) for part in wanted], dim=1))

    def _leave_early(self, mhc: Mhc, shared: Shared) -> HiddenStates:
        """Pack only the entries and keys, which later stages mirror. The rest is zeros."""
        copies = mhc.residual.hidden
        if self.outbound is None:
            return HiddenStates(copies.new_zeros(len(copies), copies.shape[2]))
        values = copies.new_zeros(len(copies), sum(self.outbound))
        _, _, kv, keys, _, _ = values.split_with_sizes(self.outbound, dim=1)
        kv.copy_(_as_words(shared.kv))
        keys.copy_(_as_words(shared.keys))
        return HiddenStates(values)

    def _for_offload(self, layer: int, step: Step) -> Step:
        """The step, but in the last layer that runs, as one in which no layer may look ahead."""
        last = step.skips_decoder and layer + 1 in self.decoder
        return replace(step, interleaving=Interleaving(wanted=True)) if last else step


def transformer_for(
    config: Config, layers: range, *, roundings: bool
) -> Callable[..., Transformer]:
    """The constructor of a stage with these layers, of either architecture."""
    if config.architecture == V4:
        return Transformer
    cuts = (layers.start, layers.stop)
    inbound, outbound = (carried(config, cut, roundings=roundings) for cut in cuts)
    return partial(V41Transformer, inbound=inbound, outbound=outbound, decoder=config.decoder)


def _own_copy(part: Tensor) -> Tensor:
    """A contiguous and aligned copy, which `contiguous` would not make of a single row."""
    return part.clone(memory_format=torch.contiguous_format)


def _as_words(part: Tensor | None) -> Tensor:
    assert part is not None
    return part.view(torch.float32)
