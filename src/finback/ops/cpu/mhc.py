"""The mHC kernels, which read and update the `hc_mult` copies of a token's hidden state."""

from finback.core.config import V41, Config
from finback.ops.cpu import vectors
from finback.ops.cpu.arguments import ByteRows, Count, FloatRows, Floats
from finback.ops.cpu.blocks import FLOAT_DECODERS
from finback.ops.cpu.values import Value, concatenate, f32
from finback.ops.cpu.vectors import exp, inverse_rms, sigmoid, simd_width_for
from finback.ops.cpu.writer import Writer
from finback.weights.formats import Format


def hc_post(
    k: Writer,
    token: Value,
    hidden: Floats,
    mixing: Floats,
    first: Floats,
    first_parts: Count,
    second: Floats,
    second_parts: Count,
    *,
    config: Config,
) -> None:
    """Mixes a sub-layer's output into one token's hidden state, in place.

    The output is the sum of all parts of `first` and `second`, such as the routed and the shared
    experts.
    """
    hc_mult, width, simd_width = (
        config.hc_mult,
        config.hidden_size,
        simd_width_for(k, config.hidden_size),
    )
    factors = mixing + token * ((1 + hc_mult) * hc_mult)
    for at in k.range(0, width, simd_width):
        output = k.variable(k.zeros(simd_width))
        for outputs, parts in ((first, first_parts), (second, second_parts)):
            for part in k.range(0, parts):
                output.value += outputs[(token * parts + part) * width + at, simd_width]
        places = [(token * hc_mult + copy) * width + at for copy in range(hc_mult)]
        sources = [hidden[place, simd_width] for place in places]
        for destination, place in enumerate(places):
            total = output.value * factors[destination]
            for index, source in enumerate(sources, 1):
                total = k.fma(source, factors[index * hc_mult + destination], total)
            hidden[place] = total


def hc_pre(
    k: Writer,
    token: Value,
    hidden: Floats,
    fn: ByteRows,
    mixes: Count,
    base: Floats,
    scale: Floats,
    gain: Floats,
    x: FloatRows,
    mixing: Floats,
    last_pre: Floats,
    next_pre: Floats,
    *,
    config: Config,
    format: Format,
) -> None:
    """Mixes one token's copies into a sub-layer's normalised input `x`.

    It also writes `mixing` for `hc_post`, except for the output head, whose `fn` has only `hc_mult`
    rows. V4.1 mixes by `last_pre`, and leaves this sub-layer's own weights in `next_pre`.
    """
    hc_mult, width, simd_width = (
        config.hc_mult,
        config.hidden_size,
        simd_width_for(k, config.hidden_size),
    )
    flat, logits = hidden + token * (hc_mult * width), k.scratch(f32, hc_mult * (hc_mult + 2))
    factor = inverse_rms(k, flat, hc_mult * width, config.norm_eps)
    for first in k.range(0, mixes, hc_mult):
        sums = [k.variable(k.zeros(simd_width)) for _ in range(hc_mult)]
        for at in k.range(0, hc_mult * width, simd_width):
            for mix, total in enumerate(sums):
                packed = fn[first + mix] + at * format.block_bytes
                weights = FLOAT_DECODERS[format](k, packed, simd_width)
                total.value = k.fma(weights, flat[at, simd_width], total.value)
        dots = concatenate([total.value.sum() for total in sums]) * factor
        logits[first] = scale[(first // hc_mult).at_most(2)] * dots + base[first, hc_mult]

    pre = sigmoid(k, logits[0, hc_mult]) + config.hc_eps
    if config.architecture == V41:
        next_pre[token * hc_mult], pre = pre, last_pre[token * hc_mult, hc_mult]
    for at in k.range(0, width, simd_width):
        mixed = flat[at, simd_width] * pre[0]
        for copy in range(1, hc_mult):
            mixed = k.fma(flat[copy * width + at, simd_width], pre[copy], mixed)
        x[token][at] = mixed
    vectors.rms_norm(k, x[token], gain, x[token], width, config.norm_eps)

    with k.when(mixes > hc_mult):
        post = 2 * sigmoid(k, logits[hc_mult, hc_mult])
        comb = _sinkhorn(k, config, [logits[(2 + i) * hc_mult, hc_mult] for i in range(hc_mult)])
        for index, factors in enumerate([post, *comb]):
            mixing[(token * (1 + hc_mult) + index) * hc_mult] = factors


def _sinkhorn(k: Writer, config: Config, logits: list[Value]) -> list[Value]:
    """Makes a matrix nearly doubly stochastic, from a vector of logits for each of its rows."""
    weights = [exp(k, each - each.max()) for each in logits]
    rows = [k.variable(each / each.sum() + config.hc_eps) for each in weights]

    def balance_columns() -> None:
        totals = sum((row.value for row in rows[1:]), rows[0].value) + config.hc_eps
        for row in rows:
            row.value /= totals

    balance_columns()
    for _ in k.range(1, config.sinkhorn_rounds):
        for row in rows:
            row.value /= row.value.sum() + config.hc_eps
        balance_columns()
    return [row.value for row in rows]
