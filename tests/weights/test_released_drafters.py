"""A checkpoint as DeepSeek releases it, with a drafter of its own in FP8 and FP4."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

import finback
from finback.ops.reference.backend import ReferenceOps
from finback.weights.synth.drafters import write_synthetic_drafter
from support.drafter_files import as_released
from support.drafting import Pair
from support.layouts import SMALL, random_model, write_official

PRESET = replace(SMALL, hidden_size=256)  # the least that a synthetic drafter's formats allow
PROMPT = [7, 300, 41, 5, 222, 96]


@dataclass
class Release:
    kind: str
    stored: dict
    folder: Path
    in_f32: Path  # the same values, with the drafter's unpacked


@pytest.fixture(scope="module", params=["mtp", "dspark"])
def release(request, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("release"), random_model(PRESET)
    write_synthetic_drafter(folder / "shapes.gguf", PRESET, request.param)
    stored, plain, settings = as_released(folder / "shapes.gguf")
    return Release(
        request.param,
        stored,
        write_official(folder / "released", model, model.stored | stored, **settings),
        write_official(folder / "f32", model, model.stored | plain, **settings),
    )


def test_the_names_and_types_are_the_published_ones(release, listings):
    edition = {"mtp": "preview", "dspark": "0731"}[release.kind]
    shards = json.loads((listings / f"safetensors-flash-{edition}.json").read_text())["shards"]
    rows = (row for rows in shards.values() for row in rows)
    assert {(name, dtype) for name, dtype, _ in rows if name.startswith("mtp.")} == {
        (re.sub(r"experts\.\d+", "experts.{E}", name), dtype)
        for name, (dtype, _) in release.stored.items()
    }


def first_draft_logits(folder, device="cpu", **backend):
    pair = Pair(folder, folder, device, layers=range(1, 4), **backend)
    return pair.after(PROMPT, count=1)[1].cpu()


def test_packed_tensors_draft_as_their_values_do(release):
    found, expected = map(first_draft_logits, (release.folder, release.in_f32))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def cpu_kernels(config, device):
    from finback.ops.cpu.backend import CpuOps  # a GPU's machine may have no LLVM

    return CpuOps(config)


def gpu_kernels(config, device):
    from finback.ops.triton.backend import TritonOps

    return TritonOps(config, device)


@pytest.mark.parametrize(
    ("device", "kernels"),
    [
        pytest.param("cpu", cpu_kernels, marks=pytest.mark.long, id="cpu"),
        pytest.param("cuda:0", gpu_kernels, marks=pytest.mark.gpu, id="gpu"),
    ],
)
def test_kernels_draft_as_the_reference_does(release, device, kernels):
    expected = first_draft_logits(release.in_f32, backend=ReferenceOps)
    found = first_draft_logits(release.folder, device, backend=kernels)
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.long
def test_a_checkpoint_is_its_own_drafter(release):
    answers, sizes = [], {"devices": ["cpu"], "ctx": 256, "chunk": 64, "max_streams": 1}
    for drafting in ({"speculation": False}, {"draft": release.folder}):
        with finback.load(release.folder, **sizes, **drafting) as model:
            answers.append(list(model.submit(PROMPT, max_tokens=24, seed=1, ignore_eos=True)))
            assert bool(model.stats().drafted_tokens) == ("draft" in drafting)
    assert answers[0] == answers[1]
