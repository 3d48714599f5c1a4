"""Manifold-constrained hyper-connections (mHC), which take the place of the residual connection.

The hidden state is f32 [T, 4, D]: four copies for each token. They reach an RMS near 1,000, so they
are never rounded to f16. Between two sub-layers, one kernel mixes the first's output into the
copies, and collapses them to the second's input.

The *mixes* of a token are its copies times `HyperConnection.fn`: 4 logits for the pre weights, 4
for the post weights, and 16 for the 4 x 4 matrix comb. The input needs only the first 4, so
`mhc_mixing.py` computes the others, beside the sub-layer. In V4.1 the pre weights are *delayed*:
the input takes those of the sub-layer before, so all 24 are computed beside it.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback.core.batch import BATCH_INVARIANT_TOKENS
from finback.core.config import Config
from finback.ops.operands import HyperConnection, Residual
from finback.ops.triton import mhc_hopper
from finback.ops.triton.launcher import Launcher
from finback.ops.triton.mhc_update import load_copies, load_pre, update_copies, weighted_sum
from finback.ops.triton.primitives import await_inputs, prefetch

HC_MULT = 4  # copies of the hidden state; the kernels are written out for this many
TOKEN_THRESHOLDS = (BATCH_INVARIANT_TOKENS,)


@triton.jit(do_not_specialize=["first_parts", "second_parts"])
def hc_pre_kernel(
    hidden,
    mixing,
    first,
    second,
    first_parts,
    second_parts,
    fn,
    base,
    scale,
    gain,
    x,
    norm_eps,
    hc_eps,
    HIDDEN_SIZE: tl.constexpr,
    MAX_PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Updates one token's copies as `update_copies` says, and collapses them into `x`, f16 [T, D].

    That is their sum by the pre weights, RMS-normalised. If `fn` is None it only updates them.
    """
    token = tl.program_id(0).to(tl.int64)
    # Threads take runs of four columns, so that no operand's type changes the order of the sums.
    column = tl.max_contiguous(tl.arange(0, BLOCK), 4)
    inside = column < HIDDEN_SIZE
    if PDL and fn is not None:
        if token == 0:
            prefetch(fn, 4 * 4 * HIDDEN_SIZE * fn.dtype.element_ty.primitive_bitwidth // 8)
    await_inputs(PDL)
    outputs = (first, second, first_parts, second_parts)
    copies = update_copies(hidden, mixing, outputs, token, column, inside, HIDDEN_SIZE, MAX_PARTS)
    if fn is not None:
        products = (weighted_sum(copies, copies),)
        for mix in tl.static_range(4):
            row = load_copies(fn + mix * 4 * HIDDEN_SIZE + column, inside, HIDDEN_SIZE, "")
            products += (weighted_sum(copies, row),)
        totals = tl.reduce(products, 0, _add_five)
        inverse = tl.load(scale) * tl.rsqrt(totals[0] / (4 * HIDDEN_SIZE) + norm_eps)
        pre = ()
        for mix in tl.static_range(4):
            pre += (tl.sigmoid(tl.fma(totals[1 + mix], inverse, tl.load(base + mix))) + hc_eps,)
        mixed = weighted_sum(pre, copies)
        gains = tl.load(gain + column, mask=inside)
        norm = tl.rsqrt(tl.sum(mixed * mixed) / HIDDEN_SIZE + norm_eps)
        tl.store(x + token * HIDDEN_SIZE + column, gains * (mixed * norm), mask=inside)


@triton.jit
def _add_five(a0, a1, a2, a3, a4, b0, b1, b2, b3, b4):
    """Combines five sums at once, so that they share the barriers of one reduction."""
    return a0 + b0, a1 + b1, a2 + b2, a3 + b3, a4 + b4


@triton.jit(do_not_specialize=["first_parts", "second_parts"])
def hc_delayed_kernel(
    hidden,
    mixing,
    first,
    second,
    first_parts,
    second_parts,
    pre,
    gain,
    x,
    norm_eps,
    HIDDEN_SIZE: tl.constexpr,
    MAX_PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Does as `hc_pre_kernel` with the weights `pre`, f32 [T, 4], in blocks that divide D.

    Only a block's sum by those weights stays in registers.
    """
    token, column = tl.program_id(0).to(tl.int64), tl.max_contiguous(tl.arange(0, BLOCK), 4)
    await_inputs(PDL)
    outputs, weights = (first, second, first_parts, second_parts), load_pre(pre, token)
    mixed, squares = (), tl.zeros((BLOCK,), tl.float32)
    for start in tl.static_range(0, HIDDEN_SIZE, BLOCK):
        own = start + column
        copies = update_copies(hidden, mixing, outputs, token, own, True, HIDDEN_SIZE, MAX_PARTS)
        mixed += (weighted_sum(weights, copies),)
        squares = tl.fma(mixed[start // BLOCK], mixed[start // BLOCK], squares)
    norm = tl.rsqrt(tl.sum(squares) / HIDDEN_SIZE + norm_eps)
    for start in tl.static_range(0, HIDDEN_SIZE, BLOCK):
        values = tl.load(gain + start + column) * (mixed[start // BLOCK] * norm)
        tl.store(x + token * HIDDEN_SIZE + start + column, values)


def hc_post(launch: Launcher, config: Config, residual: Residual) -> Tensor:
    """Implements `Ops.hc_post`: applies the pending outputs in place -> f32 [T, 4, D]."""
    if residual.outputs:
        _launch(launch, config, residual, (None,) * 5)
    return residual.hidden


def hc_pre(
    launch: Launcher, config: Config, residual: Residual, hc: HyperConnection
) -> tuple[Tensor, Residual]:
    """Implements `Ops.hc_pre`: returns the input, f16 [T, D], and a residual without mixing."""
    x = launch.empty(len(residual.hidden), config.hidden_size, dtype=torch.float16)
    if residual.pre is None:
        _launch(launch, config, residual, (hc.fn, hc.base, hc.scale, hc.gain, x))
    else:
        _launch_delayed(launch, config, residual, hc.gain, x)
    return x, Residual(residual.hidden, pre=residual.pre)


def _update_operands(residual: Residual) -> tuple[Tensor | int, ...]:
    """Returns each kernel's operands from `hidden` to `second_parts`."""
    hidden = residual.hidden
    # The hidden states stand in for a missing operand, of which no part is read.
    mixing, outputs, parts = hidden, [hidden, hidden], [0, 0]
    for index, output in enumerate(residual.outputs):
        assert residual.mixing is not None, "`hc_mixing` must follow `hc_pre`"
        mixing, outputs[index], parts[index] = residual.mixing, output, output.shape[1]
    return hidden, mixing, *outputs, *parts


def _launch_delayed(
    launch: Launcher, config: Config, residual: Residual, gain: Tensor, x: Tensor
) -> None:
    operands = (*_update_operands(residual), residual.pre, gain, x, config.norm_eps)
    sizes = {"HIDDEN_SIZE": config.hidden_size, "MAX_PARTS": config.experts_used}
    clustered = launch.target.hopper_kernels and config.hidden_size == mhc_hopper.DELAYED_SIZE
    if clustered and len(x) <= BATCH_INVARIANT_TOKENS:
        kernel, options = mhc_hopper.hc_delayed_cluster_kernel, mhc_hopper.OPTIONS
    else:
        block = math.gcd(config.hidden_size, 1024)
        kernel, options = hc_delayed_kernel, {"BLOCK": block, "num_warps": block // 128}
    launch(kernel, (len(x),), *operands, **sizes, **options, **launch.registers(128))


def _launch(
    launch: Launcher, config: Config, residual: Residual, collapse: tuple[Tensor | None, ...]
) -> None:
    """Launches the kernel that suits a step. `collapse` holds its operands from `fn` to `x`."""
    tokens = len(residual.hidden)
    operands = (*_update_operands(residual), *collapse, config.norm_eps, config.hc_eps)
    sizes = {"HIDDEN_SIZE": config.hidden_size, "MAX_PARTS": config.experts_used}
    clustered = launch.target.hopper_kernels and config.hidden_size == mhc_hopper.HIDDEN_SIZE
    # A larger step fills the GPU without clusters, which would only add work.
    if clustered and tokens <= BATCH_INVARIANT_TOKENS and collapse[0] is not None:
        kernel, options = mhc_hopper.hc_pre_cluster_kernel, mhc_hopper.OPTIONS
    else:
        block = triton.next_power_of_2(config.hidden_size)
        kernel, options = hc_pre_kernel, {"BLOCK": block, "num_warps": triton.cdiv(block, 512)}
    launch(kernel, (tokens,), *operands, **sizes, **options, **launch.registers(128))
