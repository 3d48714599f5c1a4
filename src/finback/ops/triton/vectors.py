"""Device functions that work along the last dimension of f32 [rows, n], or elementwise."""

import torch
import triton
import triton.language as tl


@triton.jit
def rms_norm(x, eps, COUNT: tl.constexpr):
    """RMS-normalises each row over COUNT columns, with no gain. Further columns must be zero."""
    return x * tl.rsqrt(tl.sum(x * x, 1) / COUNT + eps)[:, None]


@triton.jit
def load_rotation(cos_sin, token, WIDTH: tl.constexpr, ROPE: tl.constexpr, CACHE: tl.constexpr):
    """Returns one token's cosines and sines, each [1, WIDTH / 2], for the last ROPE columns."""
    pair = tl.arange(0, WIDTH // 2)[None, :] - (WIDTH - ROPE) // 2
    place = cos_sin + token * ROPE + 2 * pair
    cos = tl.load(place, mask=pair >= 0, other=1.0, cache_modifier=CACHE)
    return cos, tl.load(place + 1, mask=pair >= 0, other=0.0, cache_modifier=CACHE)


@triton.jit
def apply_rotation(x, cos, sin):
    a, b = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return tl.join(a * cos - b * sin, a * sin + b * cos).reshape(x.shape[0], x.shape[1])


@triton.jit
def rotate(x, cos_sin, token, SIGN: tl.constexpr, ROPE: tl.constexpr):
    """Applies RoPE at one token's `cos_sin` to the last ROPE columns, or undoes it (SIGN -1)."""
    cos, sin = load_rotation(cos_sin, token, x.shape[1], ROPE, "")
    return apply_rotation(x, cos, SIGN * sin)


def hadamard_signs(width: int, device: torch.device) -> torch.Tensor:
    """Returns the unnormalised Walsh-Hadamard matrix, f16 [width, width]."""
    signs = torch.ones(1, 1, dtype=torch.float16, device=device)
    while len(signs) < width:
        signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
    return signs


@triton.jit
def load_signs(signs, WIDTH: tl.constexpr):
    return tl.load(signs + tl.arange(0, WIDTH)[:, None] * WIDTH + tl.arange(0, WIDTH))


@triton.jit
def hadamard(x, signs):
    """Applies the orthonormal Hadamard transform on tensor cores, with x as two f16 terms."""
    width: tl.constexpr = x.shape[1]
    high = x.to(tl.float16)
    low = (x - high.to(tl.float32)).to(tl.float16)
    return tl.dot(high, signs, tl.dot(low, signs)) * width**-0.5


@triton.jit
def ordered(x):
    """Maps f32 to its *ordinal*: a u32 that sorts in the same order.

    Ordinals avoid both ends of the range, so that 0 can mean "absent" and adding 1 cannot overflow.
    """
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    flipped = (bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True)
    return tl.where(flipped == 0, 1, tl.where(flipped == 0xFFFFFFFF, flipped - 1, flipped))


@triton.jit
def first_probe(low, high):
    """Returns the first ordinal to try in a bisection for a top-k or top-p threshold.

    It lies near `high`, since the threshold is seldom more than 16 times below the highest value.
    """
    return high - tl.minimum((high - low) // 2, 2**25)


@triton.jit
def log1p(x):
    """Returns log(1 + x), by a series where x is small."""
    return tl.where(tl.abs(x) < 0.02, x * (1 - x * (1 / 2 - x * (1 / 3 - x / 4))), tl.log(1 + x))
