"""Prints the kernels that a check would compile and its load would not, and the reverse.

Nothing is compiled or run. It is a script, since Triton must be imported without its interpreter:
`python -m support.kernels_launched MODEL`.
"""

import sys
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from finback.core.placement import Capacity, KernelChoice
from finback.core.progress import no_progress
from finback.doctor import kernel_check
from finback.doctor.random_model import Blueprint
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.launcher import Target
from finback.stage.lane import Lane
from finback.stage.loading.weights import load_transformer
from finback.stage.runner.model_runner import ModelRunner
from finback.weights.checkpoint import open_checkpoint
from support.compile_kernels import CPU, AbsentDriver, SparingLauncher
from support.stages import place_layers


def launched_by(work, config):
    launch = SparingLauncher(Target.named("cuda", 90), CPU)
    ops, keys = TritonOps(config, CPU, launch=launch), set()
    ops.launch.compile_only = True

    def note(kernel, key, *_):
        keys.add((kernel.__name__, key))

    with mock.patch.object(triton.JITFunction, "_do_compile", note):
        work(ops)
    return keys


def load(checkpoint, chunk, ops):
    capacity = Capacity(ctx=4096, chunk=chunk, slots=2, pages=32)
    placement = place_layers(checkpoint, "cpu", range(checkpoint.config.layers))
    model = load_transformer(checkpoint, placement, capacity, ops, no_progress)
    ModelRunner(model, checkpoint.config, capacity, Lane("cpu")).rehearse(ops.warm_up_sizes(chunk))


def check(checkpoint, chunk, ops):
    ops.worst = {}  # they stand in for `CheckedOps` too, since their results are junk
    with (
        mock.patch.object(kernel_check, "open_ops", return_value=ops),
        mock.patch.object(kernel_check, "CheckedOps", return_value=ops),
    ):
        coverage = kernel_check.Coverage(chunk=chunk, depth=1)
        blueprint = Blueprint.whole(checkpoint)
        diagnosis = kernel_check.check_kernels(
            blueprint, "cpu", KernelChoice(), coverage, no_progress
        )
    assert diagnosis.fault is None, diagnosis.fault


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentDriver(GPUTarget("cuda", 90, 32)))
    checkpoint = open_checkpoint(sys.argv[1])
    loaded, checked = (
        launched_by(lambda ops, work=work: work(checkpoint, 1100, ops), checkpoint.config)
        for work in (load, check)
    )
    print(len(loaded), "kernels")
    for name, key in sorted(loaded ^ checked):
        print("only loaded" if (name, key) in loaded else "only checked", name, key)
