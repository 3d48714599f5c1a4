"""What a real model computes after a hit, from each tier and in each placement."""

import shutil
from contextlib import closing, contextmanager

import pytest
import torch

import finback
from finback.core.units import GIB
from finback.weights.checkpoint import open_checkpoint
from support.golden import F32_PLAIN, LOW_PRECISION
from support.watching import Watched, agree, text

SHORT, DEEP = (127, 128, 129, 257), (4099,)
CHUNK = 192  # so that some snapshots lie inside a span
PLAIN = {"devices": ["cpu"], "backend": "reference", "roundings": False}
SPLIT = {"devices": ["cpu"] * 3}


def continued(length):
    """A prefix and more tokens, short of a new page so that it leaves the cache as it was."""
    return text(length, min(length + 40, length | 127))


def check_every_tier(load, lengths, folder, limits):
    """`load` is called twice. Returns the logits of each continuation."""
    prompts = {length: continued(length) for length in lengths}
    ctx = 128 * (1 + sum(length // 128 + 1 for length in lengths))
    options = {"ctx": ctx, "chunk": CHUNK, "max_streams": 1, "kv_disk_dir": folder}

    def resume(model, *, restores):
        answers = {length: model.ask(prompt) for length, prompt in prompts.items()}
        for length, answer in answers.items():
            assert answer.cached == length // 128 * 128
            assert answer.restored == length // 128 * restores
        return {length: answer.logits for length, answer in answers.items()}

    with load(**options) as loaded:
        model = Watched(loaded)
        for length, prompt in prompts.items():
            model.ask(prompt[:length])
        model.ask(text("unrelated", 30))
        kept = resume(model, restores=False)
        model.empty_the_pool()
        from_host = resume(model, restores=True)
        for length, logits in kept.items() if limits else ():
            assert agree(logits, model.cold(prompts[length])[-len(logits) :], limits)
    with load(**options) as loaded:
        model = Watched(loaded)
        model.ask(text("unrelated", 30))
        from_disk = resume(model, restores=True)
    for length, logits in kept.items():
        assert torch.equal(from_host[length], logits)
        assert torch.equal(from_disk[length], logits)
    return kept


def loader(path, **placement):
    return lambda **options: finback.load(path, **placement, **options)


def same(first, second):
    return all(torch.equal(first[length], second[length]) for length in first)


@pytest.mark.parametrize(
    "lengths", [SHORT, pytest.param(DEEP, marks=pytest.mark.long)], ids=["short", "deep"]
)
def test_every_tier_gives_the_same_bits_split_or_not(tmp_path, lengths, decode_once):
    whole = check_every_tier(loader("demo", **PLAIN), lengths, tmp_path / "whole", F32_PLAIN)
    split = check_every_tier(loader("demo", **PLAIN | SPLIT), lengths, tmp_path / "split", None)
    assert same(whole, split)

    prompt = continued(lengths[-1])
    options = {"ctx": 8192, "chunk": CHUNK, "kv_disk_dir": tmp_path / "whole"}
    with finback.load("demo", **PLAIN | SPLIT, **options) as other_placement:
        assert torch.equal(Watched(other_placement).ask(prompt).logits, whole[lengths[-1]])


@pytest.mark.long
def test_every_tier_gives_v41_the_same_bits_where_stages_mirror_its_pages(
    v41_tiny, tmp_path, decode_once
):
    lengths, mirroring = (128, 257), PLAIN | {"devices": ["cpu"] * 5}
    whole = check_every_tier(loader(v41_tiny, **PLAIN), lengths, tmp_path / "whole", F32_PLAIN)
    split = check_every_tier(loader(v41_tiny, **mirroring), lengths, tmp_path / "split", None)
    assert same(whole, split)
    options = {"ctx": 1024, "chunk": CHUNK, "kv_disk_dir": tmp_path / "whole"}
    with finback.load(v41_tiny, **mirroring, **options) as other_placement:
        assert torch.equal(Watched(other_placement).ask(continued(257)).logits, whole[257])


@pytest.mark.long
def test_every_tier_gives_the_same_bits_on_the_cpus_kernels(tmp_path):
    whole = check_every_tier(
        loader("demo", devices=["cpu"]), SHORT, tmp_path / "whole", LOW_PRECISION
    )
    assert same(whole, check_every_tier(loader("demo", **SPLIT), SHORT, tmp_path / "split", None))


@pytest.mark.long
def test_every_tier_gives_the_same_bits_with_a_worker_and_the_roundings(tmp_path):
    from support.cluster import Nodes

    @contextmanager
    def load(**options):
        with closing(Nodes(tmp_path)) as nodes:
            nodes.worker("demo", "2:output")
            with nodes.load("demo", "0:1", **options) as model:
                yield model

    check_every_tier(load, (257,), tmp_path / "cache", LOW_PRECISION)


@pytest.mark.long
def test_kv_from_lossy_links_does_not_reach_a_run_without_them(tmp_path):
    from support.cluster import Nodes

    options = {"ctx": 256, "kv_disk_dir": tmp_path / "cache", "dist_activation_bits": 16}
    with closing(Nodes(tmp_path)) as nodes:
        nodes.worker("demo", "2:output")
        with nodes.load("demo", "0:1", **options) as model:
            list(model.submit([5] * 129, max_tokens=1))
    assert len(list(options["kv_disk_dir"].iterdir())) == 1
    with finback.load("demo", devices=["cpu"], **options) as model:  # which has no links
        assert Watched(model).ask([5] * 129).cached == 0


@pytest.mark.gpu
def test_every_tier_gives_the_same_bits_on_a_gpu(mini_q2, tmp_path):
    whole, split = (
        check_every_tier(loader(mini_q2, devices=devices), SHORT + DEEP, tmp_path / name, None)
        for name, devices in [("whole", ["cuda:0"]), ("split", ["cuda:0"] * 2)]
    )
    assert same(whole, split)
    with finback.load(mini_q2, devices=["cuda:0"], ctx=8192, chunk=CHUNK) as model:
        cold = [model.logits(continued(length))[-len(whole[length]) :] for length in whole]
    assert agree(torch.cat(list(whole.values())), torch.cat(cold), LOW_PRECISION)


@pytest.mark.long
def test_six_conversations_in_room_for_two_each_match_themselves_alone(tmp_path, decode_once):
    turns, said = 20, 13  # and one token of reply, which takes each past two pages
    sizes = {"ctx": 384, "chunk": 192, "max_streams": 2, **PLAIN}
    with finback.load("demo", **sizes) as model:
        list(model.submit(text(0, 200), max_tokens=1))
        room = 2 * model.stats().cache_host_bytes

    histories, answers = [[] for _ in range(6)], [[] for _ in range(6)]
    with finback.load("demo", **sizes, kv_ram=room / GIB, kv_disk_dir=tmp_path) as loaded:
        model = Watched(loaded)
        for turn in range(turns):
            for number, history in enumerate(histories):
                before = len(history)
                history += text(f"{number} {turn}", said)
                answers[number].append(answer := model.ask(history))
                history += answer.reply
                assert before - 128 <= answer.cached <= before
                assert loaded.stats().cache_host_bytes <= room
        for history, given in zip(histories, answers, strict=True):
            alone = model.cold(history)
            assert any(answer.restored for answer in given)
            for answer in given:
                assert agree(answer.logits, alone[answer.cached :][: len(answer.logits)], F32_PLAIN)


def test_a_model_with_one_expert_changed_misses(tmp_path):
    tensors = open_checkpoint("demo").require(range(2, 3), embedding=False, head=False)
    experts = next(tensor for tensor in tensors if len(tensor.shape) == 3)
    copy = shutil.copy(experts.path, tmp_path / "copy.gguf")

    def reused(path):
        with finback.load(path, **PLAIN, ctx=256, kv_disk_dir=tmp_path / "cache") as model:
            return Watched(model).ask([5] * 129).cached

    assert [reused("demo"), reused(copy)] == [0, 128]
    with copy.open("r+b") as file:
        file.seek(experts.offset)
        file.write(bytes(experts.nbytes // experts.shape[0]))
    assert [reused(copy), reused("demo")] == [0, 128]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["mtp", "dspark"])
def test_a_drafters_kv_cache_is_kept_on_disk_too(mini_q2, mini_drafters, kind, tmp_path):
    def reused():
        options = {"ctx": 256, "draft": mini_drafters[kind], "kv_disk_dir": tmp_path}
        with finback.load(mini_q2, devices=["cpu"], **options) as model:
            list(generation := model.submit([5] * 129, max_tokens=1))
        return generation.cached_tokens

    assert [reused(), reused()] == [0, 128]
