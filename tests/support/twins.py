"""Random operands for running an op on the kernels and on the reference."""

import functools
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import finback.ops.triton
from finback.core.batch import PAGE_TOKENS, pages_for
from finback.core.config import V4, Config
from finback.model.rope import Rope
from finback.ops.operands import Matrix, PagedKV, Recent, Step
from finback.ops.reference.backend import ReferenceOps
from finback.ops.reference.rounding import Fp4Keys, Fp8Entries
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.launcher import Target
from finback.weights import formats

FLASH = Config(
    layers=3, hidden_size=4096, vocab=129280, max_context=2**20, norm_eps=1e-6,
    hc_mult=4, sinkhorn_rounds=20, hc_eps=1e-6,
    heads=64, head_dim=512, rope_dim=64, q_rank=1024, out_rank=1024, out_groups=8, window=128,
    ratios=(0, 4, 128), index_heads=64, index_dim=128, index_top_k=512,
    rope_base=1e4, compress_rope_base=16e4, yarn_factor=16, yarn_context=65536,
    yarn_beta_fast=32, yarn_beta_slow=1,
    experts=256, experts_used=6, expert_size=2048, hash_layers=1, route_scale=1.5,
    expert_limits=(10.0,) * 3, shared_limits=(10.0,) * 3,
)  # fmt: skip

# Small enough for the interpreter, with counts that are not powers of two.
TINY = replace(
    FLASH, hidden_size=256, vocab=9000, heads=6, head_dim=128, q_rank=384, out_rank=64,
    out_groups=2, index_heads=5, index_top_k=24, experts=3, experts_used=2, expert_size=128,
)  # fmt: skip

# The expressions and tiles that other GPUs get, to be run on this one.
OTHER_TARGETS = {
    "ampere": Target.named("cuda", 86),
    "portable": Target.named("any", None),
}

# The portable twins of the Gluon kernels, which are in the files named *_hopper.py.
REPLACED_ON_HOPPER = {
    "attend_kernel",
    "score_kernel",
    "topk_kernel",
}
REPLACED_ON_AMD = {"gemv_kernel", "split_k_kernel", "gemm_kernel", "operand_order_kernel"}
ONLY_IN_V4 = {"compress_kernel", "hc_pre_cluster_kernel"}
ONLY_IN_V41 = {
    "hc_delayed_kernel",
    "hc_delayed_cluster_kernel",
    "pool_kernel",
    "encode_kernel",
    "store_entries_kernel",
    "score_blocks_kernel",
    "number_entries_kernel",
    "engram_rows_kernel",
    "engram_gate_kernel",
}
CHANGED_IN_V41 = {
    "attend_kernel",
    "attend_hopper_kernel",
    "attend_split_hopper_kernel",
    "score_kernel",
    "fused_score_kernel",
    "fp8_query_kernel",
    "fp8_score_kernel",
    "topk_kernel",
    "radix_topk_kernel",
    "hc_mixes_kernel",
    "hc_sinkhorn_kernel",
    "rms_norm_kernel",
}

# The `cpu` backend: for this processor, and with only the instructions that others have.
SIMD_KINDS = ("simd", "simd-avx2", "simd-portable")

INTERPRETED = pytest.mark.skipif(torch.cuda.is_available(), reason="kernels are compiled here")

# The RMS of a block of random bytes whose scale is 1, and (offset, multiple) of its scales.
RANDOM_BLOCKS = {
    formats.Q8_0: (73.9, [(0, 1)]),
    formats.Q2_K: (13.9, [(80, 1), (82, 1.5)]),
    formats.Q3_K: (43.3, [(108, 1)]),
    formats.Q4_K: (258.0, [(0, 1), (2, 7.5)]),
    formats.Q5_K: (527.0, [(0, 1), (2, 15.5)]),
    formats.Q6_K: (1366.0, [(208, 1)]),
    formats.IQ1_S: (7.25, [(0, 1)]),
    formats.IQ1_M: (7.25, [(48, 1)]),  # which `_set_scales` spreads over four words
    formats.IQ2_XXS: (54.0, [(0, 1)]),
    formats.IQ2_XS: (56.0, [(0, 1)]),
    formats.IQ2_S: (56.0, [(0, 1)]),
    formats.IQ3_XXS: (150.0, [(0, 1)]),
    formats.IQ3_S: (144.0, [(0, 1)]),
    formats.IQ4_NL: (67.4, [(0, 1)]),
}
PLAIN_TYPES = {formats.F32: torch.float32, formats.F16: torch.float16, formats.BF16: torch.bfloat16}
MATRIX_FORMATS = [format for format in formats.FORMATS if format != formats.I32]
INTEGER_FORMATS = [*RANDOM_BLOCKS, formats.MXFP4]
# Those of the q2 and q4 files are tried with every size of tile, and the rest with fewer.
COMMON_FORMATS = [
    formats.F32,
    formats.F16,
    formats.Q8_0,
    formats.IQ2_XXS,
    formats.Q2_K,
    formats.Q4_K,
]
RARER_FORMATS = [format for format in MATRIX_FORMATS if format not in COMMON_FORMATS]


def cases(interpreted, gpu, simd=()):
    """Returns parameters (`twins`, value), from values for the interpreter, a GPU and SIMD."""
    return [
        *(pytest.param("cpu", each, marks=INTERPRETED, id=f"cpu-{each}") for each in interpreted),
        *(
            pytest.param(kind, each, marks=pytest.mark.gpu, id=f"{kind}-{each}")
            for kind in ("gpu", *OTHER_TARGETS)
            for each in gpu
        ),
        *(pytest.param(kind, each, id=f"{kind}-{each}") for kind in SIMD_KINDS for each in simd),
    ]


def with_tokens(interpreted, gpu):
    return pytest.mark.parametrize(
        ("twins", "num_tokens"), cases(interpreted, gpu), indirect=["twins"]
    )


def kernels_in_source(pattern="*.py"):
    files = Path(finback.ops.triton.__file__).parent.glob(pattern)
    lines = (line for file in files for line in file.read_text().splitlines())
    names = (line[4:].split("(")[0] for line in lines if line.startswith("def "))
    return {name for name in names if name.endswith("_kernel")}


def kernels_for(target, architecture=V4):
    """Returns the names of the kernels that Flash uses on a target."""
    only_on_hopper = kernels_in_source("*_hopper.py") | {"divide_kernel"}
    unused = REPLACED_ON_HOPPER if target.hopper_kernels else only_on_hopper
    for_cublas = set() if target.ptx else {"unpack_kernel"}
    of_others = REPLACED_ON_AMD if target.amd else kernels_in_source("*_amd.py")
    of_other_model = ONLY_IN_V41 if architecture == V4 else ONLY_IN_V4
    return kernels_in_source() - unused - for_cublas - of_others - of_other_model


def error(found, expected):
    """Returns the worst row's relative error, which is infinite if anything is not finite."""
    found, expected = found.flatten(1).double(), expected.flatten(1).double()
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    return errors.nan_to_num(math.inf).max().item()


def _set_scales(format, blocks, deviations):
    if format == formats.MXFP4:
        blocks[:, 0] = (127 + torch.log2(deviations.abs() / 2.93)).round().clamp(min=0)
    elif format == formats.FP8_32:
        exponents = 126 + torch.log2(deviations.abs() / 100).round()[:, None] + blocks[:, :4] % 3
        blocks.masked_fill_(blocks & 127 == 127, 0)
        blocks[:, :4] = exponents.clamp(min=0)
    elif format == formats.FP8:
        blocks.masked_fill_(blocks & 127 == 127, 0)  # NaN
        blocks.view(torch.float32)[:, 0] = deviations / 100
    elif format == formats.IQ1_M:
        bits = (deviations / RANDOM_BLOCKS[format][0]).half().view(torch.int16)
        for word in range(4):
            blocks[:, 49 + 2 * word] &= 15
            blocks[:, 49 + 2 * word] |= ((bits >> 4 * word & 15) << 4).to(torch.uint8)
    else:
        rms, scales = RANDOM_BLOCKS[format]
        for offset, multiple in scales:
            blocks.view(torch.float16)[:, offset // 2] = multiple / rms * deviations


@functools.cache
def simd_ops(config, kind="simd"):
    from finback.ops.cpu.backend import CpuOps  # a GPU's tests do not need LLVM
    from finback.ops.cpu.launcher import Launcher
    from finback.ops.cpu.target import Target

    host = Target.host()
    if kind == "simd":
        return CpuOps(config)
    if kind == "simd-portable":
        return CpuOps(config, Launcher(Target(host.triple, "generic", ())))
    if not host.has("avx2"):
        pytest.skip("needs AVX2")
    return CpuOps(config, Launcher(Target(host.triple, "generic", ("avx2", "f16c", "fma"))))


class Twins:
    """A backend's kernels and the reference ops side by side, with seeded random operands.

    Shapes are Flash's on a GPU, and tiny on the CPU.
    """

    def __init__(self, kind):
        device = "cpu" if kind in ("cpu", *SIMD_KINDS) else "cuda:0"
        target = OTHER_TARGETS.get(kind)
        self.device = torch.device(device)
        self.config = TINY if device == "cpu" else FLASH
        if kind in SIMD_KINDS:
            self.kernels, self.input_dtype = simd_ops(self.config, kind), torch.float32
        else:
            self.kernels = TritonOps(self.config, self.device, target)
            self.input_dtype = torch.float16
        self.reference = ReferenceOps(self.config, self.device)
        self.kv_codec, self.key_codec = Fp8Entries(self.config.rope_dim), Fp4Keys()
        self._source = {"generator": torch.Generator(device).manual_seed(0), "device": device}

    def normal(self, *shape):
        return torch.randn(shape, **self._source)

    def integers(self, stop, *shape, dtype=torch.int32):
        return torch.randint(stop, shape, dtype=dtype, **self._source)

    def inputs(self, *shape):
        """Returns GEMM inputs with the outliers that real activations have."""
        values = self.normal(*shape) * torch.where(self.integers(200, *shape) == 0, 30, 1)
        return values.to(self.input_dtype)

    def matrix(self, format, count, outputs, inputs, gain=1.0):
        deviation = gain / math.sqrt(inputs)
        blocks = count * outputs * inputs // format.block_values
        if format in PLAIN_TYPES:
            data = (deviation * self.normal(blocks)).to(PLAIN_TYPES[format])
        else:
            data = self.integers(256, blocks, format.block_bytes, dtype=torch.uint8)
            _set_scales(format, data, deviation * (1 + 0.2 * self.normal(blocks)))
        return Matrix(format, (count, outputs, inputs), data.view(torch.uint8).view(count, -1))

    def step(self, spans):
        """Returns a step of (start, length) spans. Slots run backwards, and pages are shuffled."""
        reach, slots = max(map(sum, spans)), len(spans)
        places = [
            (position, slots - 1 - index, start, start + length)
            for index, (start, length) in enumerate(spans)
            for position in range(start, start + length)
        ]
        pages = torch.randperm(slots * pages_for(reach), dtype=torch.int32, **self._source)
        places = torch.tensor(places, dtype=torch.int32, device=self.device)
        tokens = self.integers(self.config.vocab, len(places))
        return Step(tokens, places, pages.view(slots, -1), reach)

    def cos_sin(self, step, ratio):
        return Rope(self.config, self.device).cos_sin(step.places[:, 0])[ratio]

    def recent(self, step, size, width, dtype=torch.float32):
        """Returns a random `Recent`, with NaN at the ring positions that no token has written."""
        ring = self.normal(len(step.page_table), size, width).to(dtype)
        for slot, start in step.places[:, 1:3].unique(dim=0).tolist():
            ring[slot, start:] = math.nan
        return Recent(self.normal(len(step.places), width).to(dtype), ring)

    def paged(self, step, ratio, width, codec):
        shape = (step.page_table.numel(), PAGE_TOKENS // ratio)
        magnitude = torch.exp(self.normal(*shape, 1) / 2)
        return PagedKV(*codec.encode(magnitude * self.normal(*shape, width)), ratio)
