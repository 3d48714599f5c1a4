"""The CPU's kernels: their cache, their arithmetic, and processors that we cannot run."""

import logging
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from finback.core.errors import ModelFileError
from finback.ops.cpu import compiler, gemm, kv_entries
from finback.ops.cpu.arguments import Floats
from finback.ops.cpu.backend import CpuOps
from finback.ops.cpu.launcher import Launcher
from finback.ops.cpu.selftest import run_selftest
from finback.ops.cpu.target import Target
from finback.ops.cpu.vectors import exp, log, log1p
from finback.ops.operands import Matrix
from finback.weights.formats import IQ2_XXS, MXFP4, Q2_K, Q8_0
from support.twins import FLASH, MATRIX_FORMATS, TINY, Twins, error

X86, AVX2 = "x86_64-unknown-linux-gnu", ("avx2", "f16c", "fma")
AVX512 = (*AVX2, "avx512bw", "avx512dq", "avx512f", "avx512vl")
ARM = Target("aarch64-unknown-linux-gnu", "generic", ("dotprod",))
# Each target is paired with the instruction that it must use to multiply bytes.
TARGETS = {
    "arm": (ARM, "sdot"),
    "older-arm": (Target(ARM.triple, "generic", ()), r"(mul|mla).*\.8h"),
    "apple": (Target("arm64-apple-darwin", "apple-m1", ("dotprod",)), "sdot"),
    "avx512": (Target(X86, "generic", AVX512), "vpmaddubsw.*zmm"),
    "avx512-vnni": (Target(X86, "generic", (*AVX512, "avx512vnni")), "vpdpbusd.*zmm"),
    "avx2-vnni": (Target(X86, "generic", (*AVX2, "avxvnni")), r"\{vex\}\s+vpdpbusd.*ymm"),
}


def compile_rms_norm():
    """Loads and checks the RMSNorm kernel, and returns how many kernels had to be compiled."""
    launcher, reports = Launcher(), []
    kernel = launcher.kernel(kv_entries.rms_norm, eps=0.0)
    launcher.compile(lambda *report: reports.append(report))
    x, gain, out = (torch.full((1, 19), value, device="cpu") for value in (3.0, 2.0, 0.0))
    kernel(1, 0, x, gain, out, 19)
    torch.testing.assert_close(out, gain)
    return len(reports)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "finback" / "kernels"


def test_a_kernel_is_compiled_once_for_each_version_of_the_source(folder, monkeypatch):
    assert compile_rms_norm() == 1
    with monkeypatch.context() as patch:
        patch.delattr(compiler, "_optimised")
        assert compile_rms_norm() == 0
    monkeypatch.setattr(compiler, "_SOURCES", "edited")
    assert compile_rms_norm() == 1


def test_a_damaged_kernel_is_replaced_and_never_run(folder):
    compile_rms_norm()
    (path,) = folder.iterdir()
    sound = path.read_bytes()
    for damaged in (b"", sound[:-100], sound[:200] + bytes(len(sound) - 200)):
        path.write_bytes(damaged)
        compile_rms_norm()
        assert path.read_bytes() == sound


def test_only_the_users_own_file_of_that_very_kernel_is_run(folder, monkeypatch):
    compile_rms_norm()
    (path,) = folder.iterdir()
    path.chmod(0o666)
    assert (compile_rms_norm(), compile_rms_norm()) == (1, 0)

    Launcher().kernel(kv_entries.rms_norm, eps=100.0).load()
    (other,) = set(folder.iterdir()) - {path}
    other.replace(path)
    assert compile_rms_norm() == 1

    if os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    else:
        os.chown(path, 1, -1)
    assert compile_rms_norm() == 1


COLLECTED_IN_A_CYCLE = """
import gc
from finback.ops.cpu import kv_entries
from finback.ops.cpu.launcher import Launcher

launcher = Launcher()
launcher.kernel(kv_entries.rms_norm, eps=0.0).load()
launcher.itself = launcher
del launcher
gc.collect()
"""


def test_kernels_may_be_freed_by_the_garbage_collector(folder):
    """A failed model ends that way. glibc fills what is freed, so that any later use crashes."""
    environment = os.environ | {"MALLOC_PERTURB_": "165"}
    subprocess.run([sys.executable, "-c", COLLECTED_IN_A_CYCLE], env=environment, check=True)


def test_a_cache_that_cannot_be_written_is_done_without(folder, caplog):
    folder.parent.write_text("a file in the way")
    with caplog.at_level(logging.WARNING):
        assert compile_rms_norm() == 1
    assert f"Cannot keep compiled kernels in {folder}" in caplog.text


@pytest.mark.parametrize(
    ("function", "expected", "low", "high"),
    [(exp, torch.exp, -87, 88), (log, torch.log, 1e-9, 20), (log1p, torch.log1p, -0.99, 1e-3)],
)
def test_elementary_functions(folder, function, expected, low, high):
    def apply(k, item, x: Floats):
        x[item * 4] = function(k, x[item * 4, 4])

    x = torch.linspace(low, high, 40_000, device="cpu")
    found = x.clone()
    Launcher().kernel(apply)(len(x) // 4, 0, found)
    torch.testing.assert_close(found.double(), expected(x.double()), rtol=5e-7, atol=0)


def test_a_block_attends_to_itself_and_the_window_before_it():
    twins = Twins("simd")
    step = twins.step([(0, 5), (100, 1), (300, 5)])
    window = twins.recent(step, 144, TINY.head_dim, torch.float16)
    queries, sinks = twins.inputs(11, TINY.heads * TINY.head_dim), twins.normal(TINY.heads)
    operands = (queries, sinks, twins.cos_sin(step, 0).token, window, None, None, step)
    found, expected = (o.attend(*operands, causal=False) for o in (twins.kernels, twins.reference))
    assert error(found, expected) < 1e-5


@pytest.mark.parametrize("size", [96, 2048])
def test_heads_that_the_kernels_cannot_hold_are_refused(size):
    with pytest.raises(ModelFileError, match=f"this model's have {size}"):
        CpuOps(replace(TINY, head_dim=size))


def test_the_doctors_selftest():
    assert Target.host().summary in run_selftest()


@pytest.mark.compile
@pytest.mark.parametrize("name", TARGETS)
def test_gemv_and_gemm_use_the_dot_instructions_of_other_processors(name):
    target, instruction = TARGETS[name]
    for kernel, format, chunk in (
        (gemm.gemv, Q8_0, 32),
        (gemm.gemv, MXFP4, 64),
        (gemm.gemv, IQ2_XXS, 256),
        (gemm.gemv, Q2_K, 256),
        (gemm.gemm, Q2_K, 256),
    ):
        found = compiler.assembly(kernel, {"format": format, "chunk": chunk}, target)
        assert chunk == 32 or re.search(instruction, found)


@pytest.mark.compile
def test_every_kernel_compiles_for_arm_and_calls_no_library():
    ops = CpuOps(FLASH, Launcher(ARM))
    for format in MATRIX_FORMATS:
        ops.pack(Matrix(format, (1, 32, 4096), None))
    for kernel in ops.launcher.kernels.values():
        found = compiler.assembly(kernel.source, kernel.constants, ARM)
        assert not re.search(r"^\s+blr?\s", found, re.MULTILINE), kernel.source.__name__
