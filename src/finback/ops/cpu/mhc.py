"""Hyper-connections: mixing a sub-layer's output into the streams, and reading the next input."""

from finback.core.config import Config
from finback.ops.cpu import vectors
from finback.ops.cpu.arguments import ByteRows, Count, FloatRows, Floats
from finback.ops.cpu.blocks import FLOAT_DECODERS
from finback.ops.cpu.values import Value, concatenate, f32
from finback.ops.cpu.vectors import exp, inverse_rms, lanes_for, sigmoid
from finback.ops.cpu.writer import Writer
from finback.weights.formats import Format


def hc_post(
    k: Writer,
    row: Value,
    hidden: Floats,
    mixing: Floats,
    first: Floats,
    first_parts: Count,
    second: Floats,
    second_parts: Count,
    *,
    config: Config,
) -> None:
    """In place."""
    count, width, lanes = config.hc_mult, config.hidden_size, lanes_for(k, config.hidden_size)
    factors = mixing + row * ((1 + count) * count)
    for at in k.range(0, width, lanes):
        output = k.variable(k.zeros(lanes))
        for outputs, parts in ((first, first_parts), (second, second_parts)):
            for part in k.range(0, parts):
                output.value += outputs[(row * parts + part) * width + at, lanes]
        places = [(row * count + stream) * width + at for stream in range(count)]
        sources = [hidden[place, lanes] for place in places]
        for destination, place in enumerate(places):
            total = output.value * factors[destination]
            for index, source in enumerate(sources, 1):
                total = k.fma(source, factors[index * count + destination], total)
            hidden[place] = total


def hc_pre(
    k: Writer,
    row: Value,
    hidden: Floats,
    fn: ByteRows,
    mixes: Count,
    base: Floats,
    scale: Floats,
    gain: Floats,
    x: FloatRows,
    mixing: Floats,
    *,
    config: Config,
    format: Format,
) -> None:
    """Writes `mixing` only if there are more mixes than streams."""
    count, width, lanes = config.hc_mult, config.hidden_size, lanes_for(k, config.hidden_size)
    flat, logits = hidden + row * (count * width), k.scratch(f32, count * (count + 2))
    factor = inverse_rms(k, flat, count * width, config.norm_eps)
    for first in k.range(0, mixes, count):
        sums = [k.variable(k.zeros(lanes)) for _ in range(count)]
        for at in k.range(0, count * width, lanes):
            for mix, total in enumerate(sums):
                packed = fn[first + mix] + at * format.block_bytes
                weights = FLOAT_DECODERS[format](k, packed, lanes)
                total.value = k.fma(weights, flat[at, lanes], total.value)
        dots = concatenate([total.value.sum() for total in sums]) * factor
        logits[first] = scale[(first // count).at_most(2)] * dots + base[first, count]

    pre = sigmoid(k, logits[0, count]) + config.hc_eps
    for at in k.range(0, width, lanes):
        mixed = flat[at, lanes] * pre[0]
        for stream in range(1, count):
            mixed = k.fma(flat[stream * width + at, lanes], pre[stream], mixed)
        x[row][at] = mixed
    vectors.rms_norm(k, x[row], gain, x[row], width, config.norm_eps)

    with k.when(mixes > count):
        post = 2 * sigmoid(k, logits[count, count])
        comb = _sinkhorn(k, config, [logits[(2 + i) * count, count] for i in range(count)])
        for index, factors in enumerate([post, *comb]):
            mixing[(row * (1 + count) + index) * count] = factors


def _sinkhorn(k: Writer, config: Config, logits: list[Value]) -> list[Value]:
    """On a vector for each row of the matrix."""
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
