import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finback.core.batch import pages_for
from finback.core.errors import DeviceError, ModelFileError, OptionError
from finback.core.units import GIB
from finback.model.footprint import scratch_bytes, state_bytes
from finback.planner.hardware import Gpu, Hardware
from finback.planner.options import Options
from finback.planner.plan import GPU_HEADROOM, plan
from finback.weights.checkpoint import open_checkpoint
from support.gguf_files import listing, pack, write_hollow


@pytest.fixture(scope="module")
def flash(tmp_path_factory):
    metadata, tensors = listing("flash")
    path = tmp_path_factory.mktemp("flash") / "flash.gguf"
    return open_checkpoint(write_hollow(path, metadata, pack(tensors)))


def machine(*free_gib, host_gib=128, integrated=()):
    gpus = tuple(
        Gpu(
            device=f"cuda:{index}",
            name=f"Card {index}",
            architecture="sm_90",
            free=int(free * GIB),
            total=int(free * GIB),
            integrated=index in integrated,
        )
        for index, free in enumerate(free_gib)
    )
    return Hardware(gpus=gpus, host_free=int(host_gib * GIB))


def just_enough(checkpoint, **sizes):
    """A machine whose GPU holds exactly these sizes, with pages for one context."""
    capacity = plan(checkpoint, machine(1000), Options(**sizes)).capacity
    capacity = replace(capacity, pages=pages_for(capacity.ctx))
    return machine((gpu_bytes(checkpoint, capacity) + GPU_HEADROOM) / GIB)


def gpu_bytes(checkpoint, capacity):
    config = checkpoint.config
    weights = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    state = state_bytes(config, range(config.layers), capacity)
    return weights + state + scratch_bytes(config, capacity, "triton")


def test_a_large_gpu_takes_the_whole_model_at_the_defaults(flash):
    placement = plan(flash, machine(139), Options())
    (stage,), capacity = placement.stages, placement.capacity
    assert (stage.device, stage.layers, stage.backend) == ("cuda:0", range(43), "triton")
    assert (stage.embedding, stage.head) == (True, True)
    assert (capacity.ctx, capacity.chunk, capacity.slots) == (131072, 8192, 32)
    assert capacity.pages > 4 * pages_for(capacity.ctx)
    assert state_bytes(flash.config, stage.layers, capacity) <= 4 * GIB
    assert "cuda:0 (Card 0)" in placement.reason


def test_the_full_context_leaves_the_process_under_95_gib(flash):
    placement = plan(flash, machine(139), Options(ctx=1048576))
    assert placement.capacity.pages >= 8192
    assert placement.stages[0].bytes + GPU_HEADROOM < 95 * GIB


def test_without_a_gpu_the_cpu_maps_weights_larger_than_its_memory(flash):
    placement = plan(flash, machine(host_gib=24), Options())
    (stage,), capacity = placement.stages, placement.capacity
    assert (stage.device, stage.backend) == ("cpu", "reference")
    assert (capacity.ctx, capacity.chunk, capacity.slots) == (131072, 512, 8)
    assert "wait for the disk" in placement.reason
    assert "wait for the disk" not in plan(flash, machine(host_gib=256), Options()).reason


@pytest.mark.parametrize(
    ("hardware", "devices", "chosen"),
    [
        (machine(24, 139, 96), None, "cuda:1"),
        (machine(120, 96, integrated=[0]), None, "cuda:1"),
        (machine(120, 24, integrated=[0]), None, "cuda:0"),
        (machine(139, 96), ["hip:1"], "cuda:1"),
        (machine(96, 139), "CUDA", "cuda:0"),
        (machine(139), ["cpu"], "cpu"),
    ],
)
def test_the_device_is_the_one_named_or_else_the_best(flash, hardware, devices, chosen):
    assert plan(flash, hardware, Options(devices=devices)).stages[0].device == chosen


def test_the_chunk_gives_way_first_then_the_streams_then_the_context(flash):
    for sizes in [(131072, 2048, 32), (131072, 512, 4), (40064, 512, 1)]:
        ctx, chunk, slots = sizes
        hardware = just_enough(flash, ctx=ctx, chunk=chunk, max_streams=slots)
        capacity = plan(flash, hardware, Options()).capacity
        assert (capacity.ctx, capacity.chunk, capacity.slots) == sizes


def test_the_context_stays_within_the_models(flash):
    short = replace(flash, config=replace(flash.config, max_context=1000))
    capacity = plan(short, machine(139), Options()).capacity
    assert (capacity.ctx, capacity.pages) == (1000, 32 * 8)
    with pytest.raises(OptionError, match="at most 1,000 tokens"):
        plan(short, machine(139), Options(ctx=1001))


@given(
    free=st.floats(80, 100),
    ctx=st.none() | st.integers(2, 1048576),
    chunk=st.none() | st.integers(1, 16384),
    slots=st.none() | st.integers(1, 128),
)
def test_a_plan_keeps_its_budget_and_every_value_given(flash, free, ctx, chunk, slots):
    options = Options(ctx=ctx, chunk=chunk, max_streams=slots)
    least = just_enough(flash, ctx=ctx or 2048, chunk=chunk or 512, max_streams=slots or 1)
    try:
        placement = plan(flash, machine(free), options)
    except DeviceError:
        assert free * GIB < least.gpus[0].free
        return
    (stage,), capacity = placement.stages, placement.capacity
    assert stage.bytes == gpu_bytes(flash, capacity) <= stage.budget < free * GIB
    assert capacity.pages >= pages_for(capacity.ctx)
    assert ctx in (None, capacity.ctx)
    assert chunk in (None, capacity.chunk)
    assert slots in (None, capacity.slots)


def test_a_refusal_gives_the_true_shortfall_of_the_nearest_miss(flash):
    with pytest.raises(DeviceError, match=r"cuda:1 \(Card 1\).*--devices cpu") as refusal:
        plan(flash, machine(16, 24), Options())
    short = float(re.search(r"([0-9.]+) GiB short", str(refusal.value))[1])
    assert plan(flash, machine(24 + short + 0.1), Options()).stages[0].device == "cuda:0"
    with pytest.raises(DeviceError):
        plan(flash, machine(24 + short - 0.1), Options())


def test_a_refusal_names_the_flag_that_would_help(flash):
    with pytest.raises(DeviceError, match="Lower or leave out --ctx"):
        plan(flash, machine(84), Options(ctx=1048576))


def test_only_the_reference_backend_turns_the_roundings_off(flash):
    with pytest.raises(OptionError, match="reference backend"):
        plan(flash, machine(139), Options(roundings=False))
    placement = plan(flash, machine(139), Options(backend="reference", roundings=False))
    assert placement.stages[0].backend == "reference"


def test_an_absent_device_is_refused_with_those_present(flash):
    with pytest.raises(DeviceError, match=r"no device cuda:2.*cuda:0 \(Card 0\), cpu"):
        plan(flash, machine(139), Options(devices=["cuda:2"]))


def test_a_missing_tensor_is_found_before_any_weights_load(flash):
    tensors = {name: tensor for name, tensor in flash.tensors.items() if name != "output.weight"}
    with pytest.raises(ModelFileError, match=r"output\.weight is missing"):
        plan(replace(flash, tensors=tensors), machine(139), Options())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"devices": ["mps"]}, "no device 'mps'"),
        ({"devices": ["cuda:-1"]}, "no device 'cuda:-1'"),
        ({"devices": "cuda:0,cuda:1"}, "not supported yet"),
        ({"devices": ["cpu", "cpu"]}, "not supported yet"),
        ({"ctx": 0}, "ctx must be"),
        ({"ctx": "4096"}, "ctx must be"),
        ({"chunk": -1}, "chunk must be"),
        ({"max_streams": 1.5}, "max_streams must be"),
        ({"backend": "metal"}, "no backend 'metal'"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(OptionError, match=cause):
        Options(**options)
