"""Every kernel compiles for each kind of GPU that we support, within its shared memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from finback.ops.triton.launcher import Target
from support.gguf_files import listing, pack, write_hollow
from support.twins import INTEGER_FORMATS, RARER_FORMATS, kernels_for

TESTS = Path(__file__).parents[1]
TARGETS = {
    "sm_86": ("cuda", 86, 32, 101_376),
    "sm_90": ("cuda", 90, 32, 232_448),
    "sm_100": ("cuda", 100, 32, 232_448),
    "gfx942": ("hip", "gfx942", 64, 65_536),
    "gfx1151": ("hip", "gfx1151", 32, 65_536),
}
# Triton asks NVIDIA's driver for more only if its own use, without our tables, exceeds this.
SHARED_WITHOUT_ASKING = 49_152
TENSOR_MEMORY_COLUMNS = 512  # of a B200


def compiled_by(script, name, formats=()):
    """Runs a compile script, checks that each kernel suits the target, and returns their names."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, *script, *map(str, TARGETS[name][:3]), *formats]
    done = subprocess.run(
        command, env=environment, cwd=TESTS, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-4000:]

    compiled = [line.split() for line in done.stdout.splitlines()]
    for kernel, *figures in compiled:
        shared, tables, columns, overdeep, racy = map(int, figures)
        assert shared + tables <= TARGETS[name][3], kernel
        assert not shared <= SHARED_WITHOUT_ASKING < shared + tables, kernel
        assert columns <= TENSOR_MEMORY_COLUMNS, kernel
        assert not overdeep, kernel
        assert not racy, kernel
    return [kernel for kernel, *_ in compiled]


@pytest.mark.compile
@pytest.mark.parametrize("name", TARGETS)
def test_every_kernel_compiles(name, tmp_path):
    """Compiles at Flash's shapes, with one layer's experts from the q4 mix for its formats."""
    metadata, tensors = listing("slice", "q2")
    tensors |= {k: v for k, v in listing("slice", "q4")[1].items() if k.startswith("blk.3.")}
    path = write_hollow(tmp_path / "hollow.gguf", metadata, pack(tensors))
    target = Target.named(*TARGETS[name][:2])
    # On Hopper these formats have other kernels for a large step. The next test compiles this one.
    expected = kernels_for(target) - ({"gemm_kernel"} if target.hopper_kernels else set())
    assert set(compiled_by(["-m", "support.compile_kernels", path], name)) == expected


@pytest.mark.compile
@pytest.mark.parametrize("name", ["sm_90", "gfx942"])
def test_every_other_format_compiles(name):
    formats = [format.name for format in RARER_FORMATS]
    compiled = compiled_by(["-m", "support.compile_formats"], name, formats)
    for kernel in ("pack_kernel", "gemv_kernel", "split_k_kernel", "gemm_kernel"):
        assert compiled.count(kernel) == len(formats)
    integers = set(INTEGER_FORMATS) & set(RARER_FORMATS)
    assert compiled.count("expert_gemv_kernel") == 2 * len(integers)
