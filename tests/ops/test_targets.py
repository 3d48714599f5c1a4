"""Every kernel compiles for each kind of GPU that we support, and suits it."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

from finback.core.config import V41
from finback.ops.triton.launcher import Target
from support import kernel_facts
from support.gguf_files import listing, pack, write_hollow, write_hollow_v41
from support.twins import CHANGED_IN_V41, INTEGER_FORMATS, ONLY_IN_V41, RARER_FORMATS, kernels_for

pytestmark = pytest.mark.compile


class Gpu(NamedTuple):
    backend: str
    arch: int | str
    warp_size: int
    shared: int  # the bytes of shared memory that a program may have
    # A GPU whose variants are compiled for a close relative needs only a sample of them.
    sampled: bool = False

    @property
    def target(self):
        return Target.named(self.backend, self.arch)


GPUS = {
    "sm_80": Gpu("cuda", 80, 32, 166_912, sampled=True),
    "sm_86": Gpu("cuda", 86, 32, 101_376),
    "sm_89": Gpu("cuda", 89, 32, 101_376, sampled=True),
    "sm_90": Gpu("cuda", 90, 32, 232_448),
    "sm_100": Gpu("cuda", 100, 32, 232_448),
    "sm_120": Gpu("cuda", 120, 32, 101_376, sampled=True),
    "sm_121": Gpu("cuda", 121, 32, 101_376, sampled=True),
    "gfx942": Gpu("hip", "gfx942", 64, 65_536),
    "gfx1100": Gpu("hip", "gfx1100", 32, 65_536, sampled=True),
    "gfx1151": Gpu("hip", "gfx1151", 32, 65_536),
    "gfx1201": Gpu("hip", "gfx1201", 32, 65_536, sampled=True),
}
TESTS = Path(__file__).parents[1]
# Triton asks NVIDIA's driver for more only if its own use, without our tables, exceeds this.
SHARED_WITHOUT_ASKING = 49_152
TENSOR_MEMORY_COLUMNS = 512  # of a B200
MAX_RDNA_SPILLS = 32  # of a thread's 256 registers
# Their products are small, and RDNA's matrix cores take neither f32 nor a single row.
OFF_THE_MATRIX_CORES = {"hc_mixes_kernel", "compress_kernel"}


def compiled_by(script, gpu, formats=()):
    """Runs a compile script, checks that each kernel suits the GPU, and returns their facts."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", *script, *map(str, gpu[:3]), *formats]
    done = subprocess.run(
        command, env=environment, cwd=TESTS, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert "Warning" not in done.stderr, done.stderr[-4000:]

    compiled = kernel_facts.parse(done.stdout)
    for kernel in compiled:
        assert kernel.shared + kernel.tables <= gpu.shared, kernel
        assert not kernel.shared <= SHARED_WITHOUT_ASKING < kernel.shared + kernel.tables, kernel
        assert kernel.tensor_memory <= TENSOR_MEMORY_COLUMNS, kernel
        assert not kernel.overdeep, kernel
        assert not kernel.racy, kernel
        if gpu.target.rdna:
            assert kernel.spills <= MAX_RDNA_SPILLS, kernel
            assert not kernel.emulates_mma or kernel.name in OFF_THE_MATRIX_CORES, kernel
    return compiled


@pytest.mark.parametrize("name", GPUS)
def test_every_kernel_compiles(name, tmp_path, pytestconfig):
    """Compiles at Flash's shapes, with one layer's experts from the q4 mix for its formats."""
    metadata, tensors = listing("slice", "q2")
    tensors |= {k: v for k, v in listing("slice", "q4")[1].items() if k.startswith("blk.3.")}
    path, gpu = write_hollow(tmp_path / "hollow.gguf", metadata, pack(tensors)), GPUS[name]
    extent = "sample" if gpu.sampled or pytestconfig.getoption("sample") else "all"
    compiled = compiled_by(["support.compile_kernels", extent, path], gpu)

    # On Hopper these formats have other kernels for a large step. The next test compiles this one.
    expected = kernels_for(gpu.target) - ({"gemm_kernel"} if gpu.target.hopper_kernels else set())
    assert {kernel.name for kernel in compiled} == expected
    if gpu.target.amd:  # one token is a plain sum, with no padding
        assert {kernel.jobs for kernel in compiled if kernel.name == "gemv_amd_kernel"} == {1, 8}


@pytest.mark.parametrize("name", ["sm_86", "sm_90", "gfx1151"])
def test_what_differs_in_v41_compiles(name, tmp_path):
    path, gpu = write_hollow_v41(tmp_path / "hollow.gguf", "v41-slice"), GPUS[name]
    compiled = compiled_by(["support.compile_kernels", "v41", path], gpu)
    expected = kernels_for(gpu.target, V41) & (ONLY_IN_V41 | CHANGED_IN_V41)
    assert {kernel.name for kernel in compiled} == expected


@pytest.mark.parametrize(
    ("name", "products"),
    [
        ("sm_90", ["gemv_kernel", "split_k_kernel", "gemm_kernel"]),
        ("gfx942", ["gemv_amd_kernel", "gemm_amd_kernel", "gemm_amd_kernel"]),
    ],
    ids=["sm_90", "gfx942"],
)
def test_every_other_format_compiles(name, products):
    formats = [format.name for format in RARER_FORMATS]
    compiled = compiled_by(["support.compile_formats"], GPUS[name], formats)
    counts = Counter(kernel.name for kernel in compiled)
    for kernel, variants in Counter(["pack_kernel", *products]).items():
        assert counts[kernel] == variants * len(formats)
    assert counts["expert_gemv_kernel"] == 2 * len(set(INTEGER_FORMATS) & set(RARER_FORMATS))
