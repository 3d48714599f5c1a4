"""Loans, tranches and tiers through long sequences of steps, bit for bit against a resident stage.

The planning kernels, the cache's buffer, the files and their reads are real. Plain torch stands in
for the two kernels that take the interpreter's time, which `test_offload_interpreted.py` runs.
"""

import os
import random
import shutil

import pytest
import torch

from finback.core.batch import MAX_GRAPH_TOKENS
from finback.core.errors import EngineError, ModelFileError
from finback.core.pausable import finish
from finback.ops.operands import Interleaving
from finback.ops.reference.backend import ReferenceOps
from finback.ops.triton import kernel_sets
from finback.ops.triton.backend import TritonOps
from finback.stage import assemble
from finback.stage.offload import assisted, footprint, layer, source
from finback.stage.offload.pinning import PinnedMemory
from finback.stage.offload.profile import default_profile, read_profile
from finback.stage.runner import model_runner
from finback.weights.checkpoint import open_checkpoint
from finback.weights.identity import layer_identity
from support.offload import (
    favour_the_cpu,
    swap_eagerly,
    tiers_of,
    tiny_steps,
    write_tiny,
    write_tiny_v41,
)
from support.pruning import write_compact, write_masked
from support.residency import plain_fetch
from support.stages import logits_of, open_split, open_stage, span
from support.twins import INTERPRETED

pytestmark = INTERPRETED

LAYERS, EXPERTS = 3, 8
ALL, EXPERT_BYTES = LAYERS * EXPERTS, 3 * 128 * 128 * 2
PROMPT = [1, 2, 3]


class PlainExperts(ReferenceOps, TritonOps):
    """Computes each job from the bytes in its expert slot, into scratch from the launcher."""

    def __init__(self, config, device, target):
        ReferenceOps.__init__(self, config, device)
        TritonOps.__init__(self, config, device, target)

    def hc_post(self, residual):
        hidden = ReferenceOps.hc_post(self, residual)
        return self.launch.empty(*hidden.shape).copy_(hidden)

    def moe(self, x, weights, routing):
        if routing is None:
            return ReferenceOps.moe(self, x, weights, None)
        outputs = self.launch.empty(*routing.experts.shape, x.shape[1]).fill_(torch.nan)
        for token, experts in enumerate(routing.experts.tolist()):
            for rank, expert in enumerate(experts):
                if (slot := expert if weights.slots is None else int(weights.slots[expert])) >= 0:
                    gate, up, down = (
                        each.data[slot].view(torch.float16).view(128, 128).float()
                        for each in (weights.gate, weights.up, weights.down)
                    )
                    activated = (gate @ x[token]).tanh() * (up @ x[token])
                    outputs[token, rank] = routing.weights[token, rank] * (down @ activated)
        return outputs


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("models") / "tiny.gguf", LAYERS, EXPERTS, used=2)


@pytest.fixture(scope="module")
def open_tiny(model):
    with pytest.MonkeyPatch.context() as monkeypatch, tiny_steps(monkeypatch, large=len(PROMPT)):
        monkeypatch.setattr(kernel_sets, "TritonOps", PlainExperts)
        monkeypatch.setattr(source, "fetch", plain_fetch)
        monkeypatch.setattr(footprint, "STAGED_TOKENS", 1)
        yield lambda path=model, chunk=3, **options: open_stage(
            path, "cpu", backend="triton", ctx=32, chunk=chunk, **options
        )


def conversation(stage, at_pause=lambda: None):
    """Steps of all three sizes, of which a large one lets a decode into its pauses."""
    logits = [logits_of(stage, [9, 8, 7], 2)]
    batch = [span(PROMPT, slot=1, wants_logits=True)]
    prefill = stage.launch(batch, lambda: (None, None), Interleaving(wanted=True))
    for position in (3, 4):
        next(prefill)
        logits.append(logits_of(stage, [position], start=position))
        at_pause()
    logits.append(finish(prefill).result()[0].logits)
    logits.append(logits_of(stage, [4, 5, 6, 7], 3, start=3, slot=1))
    assert all(each.isfinite().all() for each in logits)
    return torch.cat(logits).view(torch.int32)


@pytest.fixture(scope="module")
def resident(open_tiny):
    with open_tiny() as stage:
        return conversation(stage)


def hot_count(stage):
    return int((stage._cache._loans.hot_slot >= 0).sum())


@pytest.mark.parametrize("pinned", [2**40, 0], ids=["pinned", "unpinned"])
@pytest.mark.parametrize("cold", [6, 21], ids=["whole-layers", "tranches"])
def test_a_prompt_borrows_hot_slots_while_decodes_go_on(open_tiny, resident, cold, pinned):
    with open_tiny(cold=cold, pinned=pinned) as stage:
        loans, first, at_pauses = stage._cache._loans, stage._cache.layers[0], []
        assert hot_count(stage) == ALL - cold
        found = conversation(stage, lambda: at_pauses.append((hot_count(stage), loans.arena.idle)))
        assert torch.equal(found, resident)
        assert (first.large.room < first.most_cold) == (cold == 21)
        assert all(hot < ALL - cold and not idle for hot, idle in at_pauses)
        # The last step was a decode, which took the loan back and began to fill its slots.
        assert not loans.outstanding
        assert hot_count(stage) + int((loans.vacant >= 0).sum()) == ALL - cold
        assert hot_count(stage) > at_pauses[0][0]


@pytest.fixture(scope="module")
def v41(tmp_path_factory):
    return write_tiny_v41(tmp_path_factory.mktemp("models") / "v41.gguf", EXPERTS)


def skipping_conversation(stage):
    """Two steps skip the decoder. Another slot decodes after each, and in the second's pauses."""
    logits = [logits_of(stage, [9])]
    for start, interleaving in [(0, None), (3, Interleaving(wanted=True))]:
        batch = [span(PROMPT, start, slot=1, skips_decoder=True)]
        for _ in stage.launch(batch, lambda: (None, None), interleaving):
            logits.append(logits_of(stage, [8], start=len(logits)))
        logits.append(logits_of(stage, [7], start=len(logits)))
    assert len(logits) == 5  # so it paused after the encoder's layers alone
    logits.append(logits_of(stage, [4, 5, 6, 7], 3, start=6, slot=1))
    assert all(each.isfinite().all() for each in logits)
    return torch.cat(logits).view(torch.int32)


@pytest.mark.parametrize(
    ("cold", "pinned"),
    [(8, 2**40), pytest.param(28, 12 * EXPERT_BYTES, marks=pytest.mark.long)],
    ids=["whole-layers", "tranches-and-disk"],
)
def test_a_prompt_that_skips_the_decoder_leaves_it_no_fetch(open_tiny, v41, cold, pinned):
    """A layer would take such a fetch for its next step's. Engram's rows come from the disk."""
    with open_tiny(v41) as stage:
        expected = skipping_conversation(stage)
    with open_tiny(v41, cold=cold, pinned=pinned) as stage:
        assert torch.equal(skipping_conversation(stage), expected)
        report = stage.expert_report()
    assert report.hits + report.misses == 6 * 4 * 2  # each decode has planned in every layer
    assert (report.from_disk > 0) == (cold == 28)


def test_what_is_allocated_between_steps_is_never_borrowed(open_tiny):
    """CUDA graphs are captured then, after a warm-up whose loan has not been taken back."""
    with open_tiny(cold=6) as stage:
        logits_of(stage, PROMPT)
        loans, cached = stage._cache._loans, stage._cache.layers[0]
        buffer, scratch = cached.in_slots.gate.data.untyped_storage(), cached.launch.empty(1024)
        assert loans.outstanding
        assert not 0 <= scratch.data_ptr() - buffer.data_ptr() < buffer.nbytes()


def test_a_small_steps_misses_come_in_tranches(open_tiny, monkeypatch):
    monkeypatch.setattr(layer, "MAX_GRAPH_TOKENS", 3)
    monkeypatch.setattr(layer, "MIN_FETCH_ALL_TOKENS", 4)
    with open_tiny() as whole, open_tiny(cold=21) as stage:
        assert torch.equal(logits_of(stage, PROMPT * 2, 3), logits_of(whole, PROMPT * 2, 3))
        layers = stage._cache.layers.values()
        assert any(each.residency.moves[0] > each.small.room for each in layers)


def test_hidden_states_that_outlive_their_step_keep_the_loan(open_tiny):
    with open_tiny(cold=4, layers=range(2)) as stage:
        output = stage.step([span(PROMPT)]).output.values
        kept = output.clone()
        for tokens, start in [([4], 3), ([5, 6, 7], 4), ([8], 7)]:
            stage.step([span(tokens, start)])
        assert stage._cache._loans.outstanding
        assert torch.equal(output, kept)
        del output
        stage.step([span([4], 8)])
        assert not stage._cache._loans.outstanding


@pytest.fixture
def eager_rebalancing(monkeypatch):
    """Prompts borrow little, so that some hot slots are kept, and any lead earns a swap."""
    monkeypatch.setattr(footprint, "TRANCHE_EXPERTS", 2)
    monkeypatch.setattr(footprint.CacheLayout, "_area_bytes", 2 * EXPERT_BYTES)
    swap_eagerly(monkeypatch)


def wandering(stage):
    """Decodes whose favourite tokens change, with a prompt's chunk now and then."""
    choices, logits, start = random.Random(0), [], 0
    for number in range(18):
        tokens = choices.choices(range(number // 6 * 3, 3 + number // 6 * 3), k=1)
        tokens += [200 + number, 100] if number % 6 == 4 else []
        logits.append(logits_of(stage, tokens, start=start))
        start += len(tokens)
    return torch.cat(logits).view(torch.int32)


@pytest.fixture(scope="module")
def resident_wandering(open_tiny):
    with open_tiny() as stage:
        return wandering(stage)


@pytest.mark.parametrize(("pinned", "on_disk"), [(6, False), (2, True)], ids=["ram", "disk"])
def test_the_tiers_exclude_each_other_follow_use_and_survive_a_restart(
    open_tiny, resident_wandering, eager_rebalancing, pinned, on_disk, tmp_path
):
    options = {"cold": 12, "pinned": pinned * LAYERS * EXPERT_BYTES}
    with open_tiny(**options, expert_profile=tmp_path / "hot.json") as stage:
        cache, before = stage._cache, tiers_of(stage)
        assert torch.equal(wandering(stage), resident_wandering)
        after = tiers_of(stage)
        assert [anchored for anchored, _ in before] != [anchored for anchored, _ in after]
        for (anchored, in_ram), tiers in zip(after, cache._host.tiers.values(), strict=True):
            assert not anchored & in_ram
            assert (len(anchored), len(in_ram)) == (tiers.anchored, tiers.pinned)
        by_token_id, *by_score = (tiers.on_disk for tiers in cache._host.tiers.values())
        assert all((count > by_token_id) == on_disk for count in by_score)
        assert (stage.expert_report().from_disk > 0) == on_disk
        uses = [each.residency.uses.tolist() for each in cache.layers.values()]
    with open_tiny(**options, expert_profile=tmp_path / "hot.json") as restarted:
        for counts, (anchored, in_ram) in zip(uses, tiers_of(restarted), strict=True):
            order = [
                *sorted(anchored, key=lambda n: -counts[n]),
                *sorted(in_ram, key=lambda n: -counts[n]),
            ]
            assert [counts[n] for n in order] == sorted(counts, reverse=True)[: len(order)]


def test_ram_keeps_what_is_read_only_in_place_of_less_used_experts(open_tiny):
    with open_tiny(cold=ALL, pinned=10 * EXPERT_BYTES) as stage:
        before = tiers_of(stage)
        assert [len(in_ram) for _, in_ram in before] == [6, 2, 2]
        logits_of(stage, PROMPT, slot=1)
        assert tiers_of(stage) == before  # since no expert had been used
        logits_of(stage, PROMPT, slot=2)
        for each in stage._cache.layers.values():
            recent, in_ram = each.residency.recent, each.residency.host_slot >= 0
            assert recent[in_ram].min() >= recent[~in_ram].max()
        before = tiers_of(stage)
        logits_of(stage, [7])
        assert tiers_of(stage) != before


def test_a_split_keeps_its_profile_in_the_cache_folder_by_default(
    open_tiny, model, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(assemble, "default_profile", default_profile)
    hybrid = {"backend": "triton", "cold_experts": 6, "pinned_bytes": 2**40}
    for starts in (1, 2):
        with open_split(model, ["cpu", "cpu"], [1], ctx=16, **hybrid) as stage:
            logits_of(stage, [7])
        saved = read_profile(tmp_path / "cache" / "finback" / "expert-profile.json")
        assert [sum(counts) for counts in saved.values()] == [2 * starts] * LAYERS


def test_a_driver_that_stops_pinning_leaves_the_rest_on_the_disk(open_tiny, resident, monkeypatch):
    allowed = iter([True, True, False])  # the spare room and the first layer, and later buffers
    register = PinnedMemory._register
    monkeypatch.setattr(
        PinnedMemory, "_register", lambda *args: next(allowed, True) and register(*args)
    )
    monkeypatch.setattr("finback.stage.offload.host.HostExperts.pin_embedding", lambda _: None)
    with open_tiny(cold=12, pinned=10 * EXPERT_BYTES) as stage:
        first, *rest = (tiers.pinned for tiers in stage._cache._host.tiers.values())
        assert (first > 0, rest) == (True, [0, 0])
        assert torch.equal(conversation(stage), resident)


@pytest.mark.parametrize("fault", ["cut short", "Is a directory"])
def test_after_a_failed_read_no_step_gives_an_answer(open_tiny, model, tmp_path, fault):
    """The plan has by then given a hot slot to an expert that never came."""
    path = shutil.copy(model, tmp_path / "model.gguf")
    with open_tiny(path, cold=21, pinned=0) as stage:
        descriptor = stage._cache._host.disk._files.descriptor(path)
        sound, unreadable = os.dup(descriptor), os.open(tmp_path, os.O_RDONLY)
        if fault == "cut short":
            os.truncate(path, 4096)
        else:
            os.dup2(unreadable, descriptor)
        with pytest.raises(ModelFileError, match=fault):
            logits_of(stage, [7])
        shutil.copy(model, path)
        os.dup2(sound, descriptor)
        with pytest.raises(ModelFileError, match=f"{fault}.*Load the model again"):
            logits_of(stage, [7])
    for each in (sound, unreadable):
        os.close(each)


def test_a_step_that_the_cpu_never_answers_is_an_error(open_tiny, monkeypatch):
    with open_tiny(cold=21, pinned=0) as stage:
        monkeypatch.setattr("finback.ops.triton.doorbell.MAX_POLLS", 20)
        stage._cache._host._responders.close()
        for _ in range(2):
            with pytest.raises(EngineError, match="gave up"):
                logits_of(stage, [7])


def test_no_step_follows_one_that_failed_between_its_plan_and_its_fetch(open_tiny, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    with open_tiny(cold=21) as stage:
        monkeypatch.setattr(source, "fetch", out_of_memory)
        with pytest.raises(torch.OutOfMemoryError):
            logits_of(stage, [7])
        monkeypatch.setattr(source, "fetch", plain_fetch)
        with pytest.raises(EngineError, match=r"OutOfMemoryError.*Load the model again"):
            logits_of(stage, [7])


def test_a_prompt_that_is_dropped_a_layer_ahead_leaves_nothing_behind(open_tiny, resident):
    with open_tiny(cold=6) as stage:
        prefill = stage.launch([span([3, 2, 1], slot=2)], lambda: (None, None), Interleaving())
        next(prefill)
        assert stage._cache.layers[1]._arrivals
        prefill.close()
        assert torch.equal(logits_of(stage, [9, 8, 7], 2).view(torch.int32), resident[:3])


def test_the_cpu_takes_a_step_that_is_padded_beyond_the_chunk(open_tiny, monkeypatch):
    for module in (layer, model_runner):
        monkeypatch.setattr(module, "MAX_GRAPH_TOKENS", MAX_GRAPH_TOKENS)
    monkeypatch.setattr(layer, "MIN_FETCH_ALL_TOKENS", 1024)
    monkeypatch.setattr(assisted, "TIMED_ROUNDS", 1)
    monkeypatch.setattr(assisted, "WAKING_SECONDS", 0)
    with open_tiny(cold=21, chunk=9, assists=True, exact=False) as stage:
        favour_the_cpu(stage)
        stage.runner.pad_steps()  # as on a GPU, where 9 tokens then become 12
        assert logits_of(stage, PROMPT * 3).isfinite().all()
        assert stage.expert_report().on_cpu > 0


def test_layers_with_different_numbers_of_experts(open_tiny, tmp_path):
    keep, profile = (4, 2, 5, 3), tmp_path / "experts.json"
    whole = write_tiny(tmp_path / "whole.gguf", layers=len(keep), experts=5, used=2)
    compact = write_compact(whole, tmp_path / "compact.gguf", keep)

    def logits(stage):
        return torch.cat([logits_of(stage, PROMPT), logits_of(stage, [4, 5], 1, start=3)])

    with open_tiny(write_masked(whole, tmp_path / "masked.gguf", keep)) as stage:
        expected = logits(stage)
    # Layer 1 has no expert to spare, so it stays resident between two offloaded layers.
    with open_tiny(compact, cold=6, expert_profile=profile) as stage:
        assert list(stage._cache.layers) == [0, 2, 3]
        torch.testing.assert_close(logits(stage), expected, rtol=0, atol=1e-4)
        assert stage.expert_report().misses > 0
    checkpoint, saved = open_checkpoint(compact), read_profile(profile)
    uses = [saved[layer_identity(checkpoint, index)] for index in (0, 2, 3)]
    assert [(len(counts), sum(counts)) for counts in uses] == [(4, 10), (5, 10), (3, 10)]
    with open_tiny(compact, cold=6, expert_profile=profile) as restarted:
        assert [each.residency.uses.tolist() for each in restarted._cache.layers.values()] == uses
