"""Logits against those of other people's implementations."""

import itertools

import pytest

from support.golden import (
    DEFAULTS,
    F32_PLAIN,
    F32_ROUNDED,
    LOW_PRECISION,
    against_golden,
    load_golden,
)
from support.marks import long
from support.stages import logits_of, open_stage

CHUNKS = [None, 128, 7, 1]
LIMITS = {"plain": F32_PLAIN, "rounded": F32_ROUNDED}
QUICK = [("mini-q2", "plain", 128), ("mini-q2", "rounded", None), ("mini-q4", "plain", None)]


def check(request, name, chunks, flavour, limits, device="cpu", **options):
    golden, path = load_golden(name), request.getfixturevalue(name.replace("-", "_"))
    tokens = golden["tokens"].tolist()
    options |= {"ctx": len(tokens), "roundings": flavour == "rounded"}
    with open_stage(path, device, **options) as stage:
        for chunk in chunks:
            found = against_golden(logits_of(stage, tokens, chunk), golden, flavour)
            print(name, flavour, chunk, found)
            assert found.within(limits), f"chunks of {chunk}"


@pytest.mark.parametrize(
    ("name", "flavour", "chunk"),
    [
        case if case in QUICK else long(*case)
        for case in itertools.product(["mini-q2", "mini-q4"], LIMITS, CHUNKS)
    ],
)
def test_reference_on_mini(request, name, flavour, chunk):
    if chunk:
        request.getfixturevalue("decode_once")
    check(request, name, [chunk], flavour, LIMITS[flavour])


@pytest.mark.slow
@pytest.mark.parametrize(("flavour", "limits"), LIMITS.items())
def test_reference_at_true_width(request, flavour, limits):
    check(request, "slice-q2", [None], flavour, limits)


@pytest.mark.parametrize(
    ("name", "chunks"),
    [
        ("mini-q2", [None]),
        ("mini-q4", [128]),
        long("mini-q2", [7]),
        long("mini-q4", [1]),
        pytest.param("slice-q2", [256], marks=pytest.mark.slow),
    ],
)
def test_cpu_kernels(request, name, chunks):
    check(request, name, chunks, "rounded", LOW_PRECISION, backend="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mini-q2", "mini-q4", "slice-q2"])
def test_kernels(request, name):
    check(request, name, CHUNKS, "rounded", DEFAULTS, "cuda:0")
