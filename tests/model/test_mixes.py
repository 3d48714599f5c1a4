"""Whole models in each publisher's mix of formats."""

import json
from collections import Counter

import numpy as np
import pytest
import torch

from finback.ops.reference.blocks import Decoder
from finback.weights.formats import FORMATS, I32
from finback.weights.synth import write_synthetic
from finback.weights.synth.fill import fill
from finback.weights.synth.recipes import Recipe
from support.gguf_files import listing
from support.golden import LOW_PRECISION, agreement
from support.stages import logits_of, open_stage, text

GPU = "cuda:0"
PUBLISHED = {
    "q4": "antirez-q4",
    "mxfp4": "antirez-mxfp4",
    "converter": "llamacpp-converter-mxfp4",
    "ud-iq2-xxs": "unsloth-0731-UD-IQ2_XXS",
    "ud-iq3-xxs": "unsloth-0731-UD-IQ3_XXS",
}


def format_counts(preset, mix):
    return Counter(format.name for format, _ in listing(preset, mix)[1].values())


@pytest.mark.parametrize("mix", PUBLISHED)
def test_a_mix_has_the_published_formats_even_with_few_layers(listings, mix):
    published = json.loads((listings / "gguf-type-mixes.json").read_text())[PUBLISHED[mix]]
    assert format_counts("flash", mix) == published["type_counts"]
    assert set(format_counts("slice", mix)) == set(published["type_counts"])


@pytest.mark.parametrize("format", [f for f in FORMATS if f != I32], ids=lambda f: f.name)
def test_a_synthetic_matrix_is_as_loud_in_any_format(format):
    recipe = Recipe("matrix", (64, 1024), format, std=0.03)
    data = np.empty(recipe.nbytes, np.uint8)
    fill(data, recipe, experts=0, seed=0)
    values = (
        Decoder(torch.device("cpu")).decode(format, torch.from_numpy(data).view(64, -1)).numpy()
    )
    assert values.std() == pytest.approx(0.03, rel=0.08)
    assert abs(values.mean()) < 0.002


def test_a_model_runs_with_even_its_smallest_matrices_quantised(tmp_path):
    write_synthetic(tmp_path / "mini.gguf", "mini", "q3-k")
    with open_stage(tmp_path / "mini.gguf", ctx=128) as stage:
        assert logits_of(stage, text(5)).std().item() == pytest.approx(2, rel=0.1)  # as designed


def prompt_then_single_tokens(path, **options):
    tokens = text(144)
    with open_stage(path, GPU, ctx=256, **options) as stage:
        prompt = logits_of(stage, tokens[:136])
        return torch.cat([prompt, logits_of(stage, tokens[136:], 1, start=136)])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("preset", "mix"),
    [
        ("slice", "ud-iq2-xxs"),
        ("slice", "mxfp4"),
        ("mini", "ud-iq3-xxs"),
        ("mini", "q3-k"),
        ("mini", "iq1"),
    ],
)
def test_kernels_agree_with_the_reference_whether_experts_are_hot_or_cold(preset, mix, tmp_path):
    path = tmp_path / "model.gguf"
    write_synthetic(path, preset, mix)
    try:
        expected = prompt_then_single_tokens(path, backend="reference")
        resident = prompt_then_single_tokens(path)
        hybrid = prompt_then_single_tokens(path, cold=30)
    finally:
        path.unlink()  # pytest keeps its folders
    found = agreement(resident, expected, resident.argmax(1) == expected.argmax(1))
    print(preset, mix, found)
    assert found.within(LOW_PRECISION)
    assert torch.equal(hybrid, resident)
