"""The CPU's kernel language refuses the Python that it would otherwise mistranslate."""

import inspect
import tomllib
from pathlib import Path

import llvmlite
import pytest
import torch
from packaging.requirements import Requirement

from finback.ops.cpu import compiler
from finback.ops.cpu.arguments import Floats
from finback.ops.cpu.launcher import Launcher
from finback.ops.cpu.target import Target
from finback.ops.cpu.values import f32
from finback.ops.cpu.writer import Writer


@pytest.fixture(autouse=True)
def private_kernel_cache(tmp_path, monkeypatch):
    """The cache's key does not cover the source of a kernel that a test defines."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def run(kernel, *values):
    x = torch.tensor(values, dtype=torch.float32, device="cpu")
    kernel(len(x), 0, x)
    return x.tolist()


@pytest.mark.parametrize("kind", ["value", "pointer", "variable"])
@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (lambda x: x == 0, "a.equals"),
        (lambda x: x != 0, "a.differs"),
        (lambda x: x in (0, 1), "a.equals"),
        (lambda x: 1 if x else 2, "k.when"),
        (lambda x: x and 1, "`&` and"),
    ],
)
def test_python_cannot_decide_on_what_is_known_only_at_run_time(kind, misuse, advice):
    k = Writer(Target.host())
    symbols = {"value": k.index(0), "pointer": k.words, "variable": k.variable(k.index(0))}
    with pytest.raises(TypeError, match=advice):
        misuse(symbols[kind])


def test_the_advised_comparisons_work():
    def compare(k, item, x: Floats):
        x[item] = 10 * x[item].equals(3).to(f32) + x[item].differs(4).to(f32)

    assert run(Launcher().kernel(compare), 3, 4, 5, float("nan")) == [11, 0, 1, 1]


def breaks(k, item, x: Floats):
    for _ in k.range(0, 4):
        break


def returns(k, item, x: Floats):
    for _ in k.sweep(0, item):
        return


def breaks_inside(k, item, x: Floats):
    for _ in k.range(0, 4):
        with k.when(item > 0):
            for _ in k.range(0, 4):
                break


@pytest.mark.parametrize(("source", "offset"), [(breaks, 1), (returns, 1), (breaks_inside, 3)])
def test_leaving_a_loop_early_is_an_error_that_names_the_loop(source, offset):
    line = inspect.getsourcelines(source)[1] + offset
    with pytest.raises(SyntaxError, match=f"test_cpu_language.py:{line} was left by `break`"):
        Launcher().kernel(source).load()


def affine(k, item, x: Floats, *, scale, shift):
    x[item] = x[item] * scale + shift


def test_kernels_are_told_apart_by_the_names_of_their_constants():
    for launcher in (Launcher(), Launcher()):  # The second reads the first's files.
        kernel = launcher.kernel(affine, scale=2, shift=3)
        assert run(kernel, 10) == [23]
        assert run(launcher.kernel(affine, shift=2, scale=3), 10) == [32]
        assert launcher.kernel(affine, shift=3, scale=2) is kernel


def test_two_functions_of_one_name_do_not_share_a_cached_kernel():
    def affine(k, item, x: Floats, *, scale, shift):
        x[item] = (x[item] + shift) * scale

    assert run(Launcher().kernel(globals()["affine"], scale=2, shift=3), 10) == [23]
    assert run(Launcher().kernel(affine, scale=2, shift=3), 10) == [26]


def test_the_ir_can_be_dumped():
    assert "fmul float" in compiler.llvm_ir(affine, {"scale": 2, "shift": 3}, Target.host())


def test_llvmlite_is_held_below_its_next_release():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    requirements = [Requirement(line) for line in project["dependencies"]]
    (allowed,) = [each.specifier for each in requirements if each.name == "llvmlite"]
    major, minor = llvmlite.__version__.split(".")[:2]
    assert llvmlite.__version__ in allowed
    assert f"{major}.{int(minor) + 1}" not in allowed
