"""V4.1's DSpark: against another implementation's drafts, in each layout, and in the engine."""

import pytest
import torch

import finback
from finback.core.errors import ModelFileError, OptionError
from finback.weights.checkpoint import open_checkpoint
from finback.weights.drafters.opening import open_drafter
from finback.weights.identity import drafter_identity
from finback.weights.synth.drafters import write_synthetic_drafter
from support.drafter_files import DFLASH, read_gguf, renamed, write_gguf
from support.drafting import Pair
from support.golden import load_golden
from support.speculating import Steered, speculate
from support.stages import text


@pytest.fixture(scope="module")
def dspark(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "v41-dspark.gguf"
    write_synthetic_drafter(path, "v41-mini", "dspark")
    return path


def as_dflash(source):
    metadata, tensors = read_gguf(source)
    return {
        "general.architecture": "dflash",
        "dflash.block_count": 3,
        "dflash.expert_used_count": 3,
        "dflash.block_size": 5,
        "dflash.target_layers": (7, 8, 9),
        "dflash.hyper_connection.single_pass": True,
        "tokenizer.ggml.mask_token_id": metadata["dspark.noise_token_id"],
    }, renamed(tensors, DFLASH)


def test_drafts_match_mlx_vlms(v41_mini, dspark, decode_once):
    golden, pair, start = load_golden("v41-mini-dspark"), Pair(v41_mini, dspark), 0
    tokens = golden["tokens"].tolist()
    for index, position in enumerate(golden["positions"].tolist()):
        drafts, logits = pair.after(tokens[: position + 2], start=start, count=5)
        print("largest error", (logits[0, :, ::4] - golden["logits"][index]).abs().max())
        torch.testing.assert_close(logits[0, :, ::4], golden["logits"][index], rtol=0, atol=2e-4)
        assert torch.equal(drafts[0], golden["drafts"][index])
        start = position + 1


def test_every_layout_is_the_same_drafter(v41_mini, dspark, tmp_path):
    metadata, tensors = read_gguf(dspark)
    metadata["dspark.expert_used_count"] = metadata.pop("dspark.num_experts_per_tok")
    official = renamed(tensors, {"markov_w1": "embed", "markov_w2": "head"})
    others = [
        write_gguf(tmp_path / "dflash.gguf", *as_dflash(dspark)),
        write_gguf(tmp_path / "official.gguf", metadata, official),
    ]
    opened = [open_drafter(path, open_checkpoint(v41_mini)) for path in (dspark, *others)]
    assert len({(drafter_identity(each), each.checkpoint.config) for each in opened}) == 1
    config = opened[0].checkpoint.config
    assert (opened[0].design.taps, config.experts, config.experts_used) == ((7, 8, 9), 4, 3)


def test_a_drafter_for_the_other_architecture_is_refused_by_name(
    v41_mini, mini_q2, dspark, mini_drafters, tmp_path
):
    for drafter in (dspark, write_gguf(tmp_path / "dflash.gguf", *as_dflash(dspark))):
        with pytest.raises(ModelFileError, match=r"it is for DeepSeek V4\.1, and the model is a"):
            open_drafter(drafter, open_checkpoint(mini_q2))
    for drafter in mini_drafters.values():
        with pytest.raises(ModelFileError, match="it is for DeepSeek V4, and the model is a"):
            open_drafter(drafter, open_checkpoint(v41_mini))
    with pytest.raises(ModelFileError, match="this is a main model"):
        open_drafter(v41_mini, open_checkpoint(v41_mini))
    with pytest.raises(OptionError, match="has no MTP block"):
        write_synthetic_drafter(tmp_path / "mtp.gguf", "v41-mini", "mtp")


@pytest.mark.long
def test_drafts_change_no_answer_after_a_skipped_decoder_and_a_cut(v41_mini, dspark, decode_once):
    options = {"backend": "reference", "roundings": False, "ctx": 1024, "chunk": 128}
    with finback.load(
        v41_mini, devices=["cpu"] * 2, split=[7, 3], draft=dspark, **options
    ) as model:

        def answer(speculation):
            speculate(model, speculation)
            generation = model.submit(text(700), max_tokens=6, temperature=0, logprobs=0)
            tokens = list(generation)
            return [token.id for token in tokens], [token.logprob for token in tokens]

        tokens, logprobs = answer(Steered(proposed=5, forced=5))
        assert model.stats().drafted_tokens > 0
        assert answer(None) == (tokens, pytest.approx(logprobs, abs=2e-4))
