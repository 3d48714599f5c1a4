"""The planner's choices. tests/stage/test_footprint.py measures the sizes that they rest on."""

import re
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from finback.core.batch import pages_for
from finback.core.errors import DeviceError, ModelFileError, OptionError
from finback.core.placement import Capacity, LayerRange
from finback.core.units import GIB, MIB
from finback.hardware.devices import Gpu, Hardware
from finback.model.kv_layout import kv_cache_bytes
from finback.ops.backend import BACKENDS
from finback.planner.cluster import Node, plan_assumed, plan_cluster
from finback.planner.layer_ranges import parse_layer_range
from finback.planner.memory.budgets import CPU_OVERHEAD, GPU_OVERHEAD, HOST_OVERHEAD
from finback.planner.options import Options
from finback.planner.plan import plan
from finback.planner.preflight import place_on
from finback.stage.footprint import StageFootprint
from finback.stage.offload.tiers import divide
from finback.weights.checkpoint import open_checkpoint
from finback.weights.formats import FP8
from finback.weights.synth import MIXES
from finback.weights.synth.recipes import recipes
from support.gguf_files import listing, pack, write_hollow

LAYER_EXPERTS = 256 * int(6.75 * MIB)


@pytest.fixture(scope="module")
def flash(tmp_path_factory):
    metadata, tensors = listing("flash")
    path = tmp_path_factory.mktemp("flash") / "flash.gguf"
    return open_checkpoint(write_hollow(path, metadata, pack(tensors)))


def machine(*free_gib, host_gib=128, in_ram_gib=0, integrated=()):
    gpus = tuple(
        Gpu(
            device=f"cuda:{index}",
            name=f"Card {index}",
            architecture="gfx1151" if index in integrated else "sm_90",
            free=int(free * GIB),
            total=int(free * GIB),
            integrated=index in integrated,
        )
        for index, free in enumerate(free_gib)
    )
    return Hardware(gpus=gpus, host_free=int(host_gib * GIB), model_in_ram=in_ram_gib * GIB)


def just_enough(checkpoint, **sizes):
    """A machine whose GPU holds exactly these sizes, with pages for one context."""
    capacity = plan(checkpoint, machine(1000), Options(**sizes)).capacity
    capacity = replace(capacity, pages=pages_for(capacity.ctx))
    return machine((gpu_bytes(checkpoint, capacity) + GPU_OVERHEAD) / GIB)


def footprint(checkpoint, layers, backend="triton"):
    ends = {"embedding": layers.start == 0, "head": layers.stop == checkpoint.config.layers}
    return StageFootprint(checkpoint=checkpoint, backend=BACKENDS[backend], layers=layers, **ends)


def gpu_bytes(checkpoint, capacity):
    whole = footprint(checkpoint, range(checkpoint.config.layers))
    weights = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    return weights + whole.kv_cache(capacity) + whole.scratch(capacity)


def stage_bytes(checkpoint, stage, capacity):
    part = StageFootprint.of(checkpoint, stage)
    weights = 0 if stage.device == "cpu" else part.weights(stage.cold_experts, capacity)
    graphs = part.prompt_graphs(capacity) if stage.prompt_graphs else 0
    return weights + part.kv_cache(capacity) + part.scratch(capacity) + graphs


def test_a_large_gpu_takes_the_whole_model_at_the_defaults(flash):
    placement = plan(flash, machine(139), Options())
    (stage,), capacity = placement.stages, placement.capacity
    assert (stage.device, stage.layers, stage.backend) == ("cuda:0", range(43), "triton")
    assert (stage.embedding, stage.head) == (True, True)
    assert (capacity.ctx, capacity.chunk, capacity.slots) == (131072, 8192, 32)
    assert capacity.pages == 32 * pages_for(capacity.ctx)
    assert "cuda:0 (Card 0)" in placement.reason


def test_one_full_context_leaves_the_process_under_95_gib(flash):
    placement = plan(flash, machine(139), Options(ctx=2**20, pool_tokens=2**20))
    assert placement.capacity.pages == 8192
    assert placement.stages[0].bytes + GPU_OVERHEAD < 95 * GIB


@pytest.mark.parametrize("free", [(139,), (79,) * 8], ids=["h200", "8 h100"])
def test_more_streams_do_not_shrink_a_pool_that_has_room(flash, free):
    few, many = (plan(flash, machine(*free), Options(max_streams=n)) for n in (32, 256))
    assert many.capacity.pages > few.capacity.pages == 32 * pages_for(131072)


def test_the_pool_takes_half_of_what_the_fullest_gpu_has_free(flash):
    sizes = {"devices": "cuda:0,cuda:1", "split": [1, 1], "ctx": 2**20}
    least = plan(flash, machine(139, 60), Options(pool_tokens=2**20, **sizes)).stages[1]
    grown = plan(flash, machine(139, 60), Options(**sizes)).stages[1]
    assert grown.bytes == pytest.approx((least.bytes + least.budget) / 2, abs=MIB)


def test_a_pool_in_the_hosts_ram_is_capped_whatever_the_streams(flash):
    for streams in (32, 256):
        placement = plan(flash, machine(120, integrated=[0]), Options(max_streams=streams))
        pool = kv_cache_bytes(flash.config, range(43), replace(placement.capacity, slots=0))
        assert 4 * GIB - MIB < pool <= 4 * GIB


def test_a_named_pool_is_kept_and_a_hybrid_pays_for_it_with_hot_experts(flash):
    usual, named = (plan(flash, machine(24), Options(pool_tokens=n)) for n in (None, 500_000))
    assert named.capacity == replace(usual.capacity, pages=pages_for(500_000))
    assert named.stages[0].hot_experts < usual.stages[0].hot_experts


@pytest.mark.parametrize("tokens", [1000, 300_000])
def test_a_named_pool_holds_on_every_node_and_bounds_the_default_context(flash, tokens):
    held = (
        LayerRange(30, 43, True),
        Capacity(ctx=131072, chunk=8192, slots=32, pages=1500, prompt_steps=3),
    )
    for loaded in (None, held):
        nodes = [
            Node(name="local", hardware=machine(140), options=Options(pool_tokens=tokens)),
            Node(name="far", hardware=machine(140), options=Options(), loaded=loaded),
        ]
        capacity = plan_cluster(flash, nodes).report.placement.capacity
        assert (capacity.ctx, capacity.pages) == (min(tokens, 131072), pages_for(tokens))


def test_a_pool_that_cannot_be_had_is_refused(flash):
    with pytest.raises(OptionError, match="must hold one --ctx of 4,096"):
        Options(ctx=4096, pool_tokens=4095)
    for hardware in (machine(139), machine()):
        with pytest.raises(DeviceError, match="lower or leave out --pool-tokens"):
            plan(flash, hardware, Options(pool_tokens=10**30))


def test_without_a_gpu_the_cpu_maps_weights_larger_than_its_memory(flash):
    placement = plan(flash, machine(host_gib=24), Options())
    (stage,), capacity = placement.stages, placement.capacity
    assert (stage.device, stage.backend) == ("cpu", "cpu")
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


def test_the_chunk_gives_way_first_then_the_slots_then_the_context(flash):
    for sizes in [(131072, 2048, 32), (131072, 512, 4), (40064, 512, 1)]:
        ctx, chunk, slots = sizes
        hardware = just_enough(flash, ctx=ctx, chunk=chunk, max_streams=slots)
        capacity = plan(flash, hardware, Options()).capacity
        assert (capacity.ctx, capacity.chunk, capacity.slots) == sizes


def test_prompt_graphs_come_after_the_sizes_and_before_a_larger_pool(flash):
    sizes = Capacity(ctx=131072, chunk=8192, slots=32, pages=pages_for(131072))
    needed = gpu_bytes(flash, sizes) + footprint(flash, range(43)).prompt_graphs(sizes)
    enough = plan(flash, machine((needed + GPU_OVERHEAD) / GIB), Options())
    assert enough.capacity == sizes
    assert (enough.stages[0].prompt_graphs, enough.stages[0].bytes) == (True, needed)

    short = plan(flash, machine((needed + GPU_OVERHEAD - 1) / GIB), Options())
    assert (short.mode, short.stages[0].prompt_graphs) == ("monolithic", False)
    assert short.capacity.covers(sizes)
    assert short.capacity.pages > sizes.pages


@pytest.mark.parametrize(
    ("free", "options", "expected"),
    [
        ((139,), {}, [True]),
        ((139,), {"devices": "cuda:0,cuda:0"}, [True, True]),
        ((24, 139), {"devices": "cuda:0,cuda:1", "split": [1, 1]}, [False, True]),
        ((24,), {}, [False]),
        ((139,), {"chunk": 64}, [False]),
        ((139,), {"devices": "cpu"}, [False]),
    ],
)
def test_only_a_gpu_that_holds_its_layers_has_prompt_graphs(flash, free, options, expected):
    report = place_on(flash, machine(*free), Options(**options))
    assert [stage["prompt_graphs"] for stage in report.as_json()["stages"]] == expected
    assert ("Short prompts replay CUDA graphs" in report.as_text()) == any(expected)


def test_the_context_stays_within_the_models(flash):
    short = replace(flash, config=replace(flash.config, max_context=1000))
    capacity = plan(short, machine(139), Options()).capacity
    assert (capacity.ctx, capacity.pages) == (1000, 32 * 8)
    with pytest.raises(OptionError, match="at most 1,000 tokens"):
        plan(short, machine(139), Options(ctx=1001))


def layers_of(placement):
    return [(stage.device, len(stage.layers)) for stage in placement.stages]


def test_one_device_that_holds_the_model_is_never_split_or_hybrid(flash):
    for hardware in (machine(139), machine(139, 139), machine(120, integrated=[0])):
        placement = plan(flash, hardware, Options())
        assert (placement.mode, placement.stages[0].hot_experts) == ("monolithic", 43 * 256)
        assert placement.stages[0].pinned_bytes == 0


@pytest.mark.parametrize(
    ("free", "gpu_vram", "size"), [(24, None, 24), (79, "auto", 79), (139, 24, 24), (24, 48, 24)]
)
def test_a_smaller_gpu_is_filled_with_hot_experts(flash, free, gpu_vram, size):
    placement = plan(flash, machine(free), Options(gpu_vram=gpu_vram))
    (stage,), capacity = placement.stages, placement.capacity
    assert placement.mode == "hybrid"
    assert (capacity.ctx, capacity.slots, capacity.pages) == (131072, 8, pages_for(131072))
    assert capacity.chunk == 8192
    assert stage.budget == size * GIB - GPU_OVERHEAD
    one_more_hot = stage_bytes(flash, replace(stage, cold_experts=stage.cold_experts - 1), capacity)
    assert stage.bytes <= stage.budget < one_more_hot
    assert stage.pinned_bytes == 43 * LAYER_EXPERTS


def test_prefill_borrows_so_that_small_cards_keep_experts_and_large_chunks(flash):
    [stage] = plan(flash, machine(24), Options()).stages
    assert stage.hot_experts >= 1800
    assert stage.host_embedding
    assert plan(flash, machine(15.4), Options()).capacity.chunk == 8192
    small = plan(flash, machine(11), Options()).capacity
    assert (small.ctx, small.slots) == (65536, 8)
    assert small.chunk > 2048
    assert plan(flash, machine(11), Options(ctx=131072)).capacity.chunk < small.chunk


def test_the_embedding_stays_on_a_gpu_that_would_gain_nothing_or_cannot_pin(flash):
    for hardware, options in [
        (machine(139), Options()),
        (machine(24), Options(pinned_ram=1)),
        (machine(62, integrated=[0]), Options()),
    ]:
        assert not plan(flash, hardware, options).stages[0].host_embedding


@pytest.mark.parametrize(
    ("host", "options", "pinned_gib", "direct"),
    [
        ({}, {"host_ram": 57}, 51, True),
        ({}, {"host_ram": 28}, 22, True),
        ({"host_gib": 60}, {}, 50, True),
        ({"host_gib": 60}, {"pinned_ram": 48}, 48, True),
        ({"host_gib": 40, "in_ram_gib": 81}, {"host_ram": 48}, 34, True),  # as copies
        ({}, {"pinned_ram": 4}, 4, False),  # the page cache has room for the rest
        ({}, {"pinned_ram": 0}, 0, False),
    ],
)
def test_short_ram_is_pinned_nearly_in_full(flash, host, options, pinned_gib, direct):
    placement = plan(flash, machine(24, **host), Options(**options))
    [stage] = placement.stages
    assert stage.pinned_bytes == pytest.approx(pinned_gib * GIB, abs=0.05 * GIB)
    assert (stage.direct_reads, stage.whole_layer_staging) == (direct, False)
    assert (stage.disk_experts > 0) == (direct and "in_ram_gib" not in host)
    assert "slower" in placement.reason


@pytest.mark.parametrize("gpus", [(24, 24), (48,)], ids=str)
def test_the_gpus_and_64_gib_of_ram_add_up_to_the_model(flash, gpus):
    placement = plan(flash, machine(*gpus, host_gib=61), Options())
    assert [stage.disk_experts for stage in placement.stages] == [0] * len(gpus)
    assert sum(stage.pinned_bytes for stage in placement.stages) < 52 * GIB
    assert placement.cache_bytes >= GIB
    assert "slower" not in placement.reason


@pytest.mark.parametrize("host_gib", [8, 32, 64])
def test_the_cold_experts_that_ram_cannot_hold_are_on_the_disk(flash, host_gib):
    placement = plan(flash, machine(24, host_gib=host_gib), Options())
    (stage,) = placement.stages
    in_ram = (stage.cold_experts - stage.disk_experts) * LAYER_EXPERTS / 256
    assert (host_gib - 15) * GIB < in_ram < host_gib * GIB - HOST_OVERHEAD - placement.cache_bytes


@pytest.mark.parametrize(
    "hardware", [machine(24), machine(139, host_gib=8), machine(24, host_gib=20, in_ram_gib=81)]
)
def test_no_expert_is_on_the_disk_while_memory_holds_it(flash, hardware):
    assert plan(flash, hardware, Options()).stages[0].disk_experts == 0


def test_a_unified_gpu_and_the_host_count_their_memory_once(flash):
    with pytest.raises(DeviceError, match=r"GiB short.*host RAM"):
        plan(flash, machine(120, host_gib=64, integrated=[0]), Options())
    from_disk = plan(flash, machine(120, host_gib=64, integrated=[0]), Options(gpu_vram=32))
    assert from_disk.stages[0].bytes + from_disk.stages[0].pinned_bytes < 56 * GIB


def test_a_carve_out_is_not_the_hosts_memory(flash):
    hardware = machine(96, host_gib=28, integrated=[0])
    hardware = replace(hardware, gpus=(replace(hardware.gpus[0], carve_out=96 * GIB),))
    assert plan(flash, hardware, Options()).mode == "monolithic"


def test_a_low_gtt_limit_is_named(flash):
    placement = plan(flash, machine(62, integrated=[0]), Options())
    assert placement.mode == "hybrid"
    assert "GTT limit" in placement.reason
    with pytest.raises(DeviceError, match="GTT limit"):
        plan(flash, machine(8, integrated=[0]), Options())


@pytest.mark.parametrize(
    ("free", "options", "expected"),
    [
        ((48, 48), {}, [("cuda:0", 22), ("cuda:1", 21)]),
        ((41, 81), {}, [("cuda:0", 14), ("cuda:1", 29)]),
        ((139, 139), {"gpu_vram": "81,41"}, [("cuda:0", 29), ("cuda:1", 14)]),
        ((48, 0.5, 48), {}, [("cuda:0", 22), ("cuda:2", 21)]),
        ((41, 81), {"devices": "cuda:1,cuda:0"}, [("cuda:1", 29), ("cuda:0", 14)]),
        ((139,), {"devices": "cuda:0,hip:0"}, [("cuda:0", 22), ("cuda:0", 21)]),
        ((139,), {"devices": "cuda:0,cpu", "split": [40, 3]}, [("cuda:0", 40), ("cpu", 3)]),
        ((), {"devices": "cpu,cpu", "split": "0.1,0.1"}, [("cpu", 22), ("cpu", 21)]),
        ((), {"devices": ["cpu"] * 3, "split": [1, 1, 1]}, [("cpu", 14), ("cpu", 15), ("cpu", 14)]),
    ],
)
def test_layers_are_split_in_order_by_fractions_or_else_by_memory(flash, free, options, expected):
    placement = plan(flash, machine(*free), Options(**options))
    assert (placement.mode, layers_of(placement)) == ("split", expected)
    assert not any(stage.hybrid for stage in placement.stages)


def test_eight_cards_hold_the_q4_mix(flash):
    tensors = {
        r.name: replace(flash.tensors[r.name], format=r.format)
        for r in recipes(flash.config, MIXES["q4"])
    }
    assert sum(tensor.nbytes for tensor in tensors.values()) > 150 * GIB
    placement = plan(replace(flash, tensors=tensors), machine(*[44] * 8), Options())
    assert [len(stage.layers) for stage in placement.stages] == [5, 6, 5, 6, 5, 5, 6, 5]
    assert all(stage.bytes <= stage.budget and not stage.hybrid for stage in placement.stages)


def test_a_tight_split_moves_a_boundary_rather_than_go_hybrid(flash):
    first = footprint(flash, range(22))
    without_kv = first.weights() + first.scratch(Capacity(ctx=2048, chunk=512, slots=1, pages=16))
    free, options = machine(*[(without_kv + GPU_OVERHEAD) / GIB] * 2), {"devices": "cuda:0,cuda:1"}
    assert plan(flash, free, Options(split=[1, 1], **options)).stages[0].hybrid
    placement = plan(flash, free, Options(**options))
    assert [(len(s.layers), s.hybrid) for s in placement.stages] == [(21, False), (22, False)]


def test_only_the_stages_that_do_not_fit_are_hybrid(flash):
    placement = plan(flash, machine(24, 79), Options(devices="cuda:0,cuda:1", split=[1, 1]))
    assert [stage.pinned_bytes for stage in placement.stages] == [22 * LAYER_EXPERTS, 0]
    assert [stage.hybrid for stage in placement.stages] == [True, False]
    assert [stage.hybrid for stage in plan(flash, machine(24, 16), Options()).stages] == [True] * 2


@pytest.mark.parametrize("hardware", [machine(24, 5), machine(24, 30, integrated=[1])])
def test_a_gpu_that_would_slow_a_split_is_left_out(flash, hardware):
    assert layers_of(plan(flash, hardware, Options())) == [("cuda:0", 43)]


def test_the_cpu_helps_a_hybrid_by_default_where_no_bit_changes(flash):
    def assistance(checkpoint, gib=24, **options):
        (stage,) = plan(checkpoint, machine(gib), Options(**options)).stages
        return stage.cpu_assists, stage.exact_assist

    assert assistance(flash) == (True, True)
    assert assistance(flash, cold_experts="cpu") == (True, False)
    assert not assistance(flash, cold_experts="gpu")[0]
    assert not assistance(flash, 139, cold_experts="cpu")[0]
    floats = {n: replace(t, format=FP8) if "_exps" in n else t for n, t in flash.tensors.items()}
    assert not assistance(replace(flash, tensors=floats), 48)[0]
    assert assistance(replace(flash, tensors=floats), 48, cold_experts="cpu") == (True, False)


def test_layers_that_route_by_token_id_are_the_last_to_use_the_disk(flash):
    placement = plan(flash, machine(24), Options(host_ram=57))
    (stage,) = placement.stages
    layout = StageFootprint.of(flash, stage).cache_layout(stage.cold_experts, placement.capacity)
    on_disk = [tiers.on_disk for tiers in divide(layout, stage.pinned_bytes)]
    assert on_disk[:3] == [0, 0, 0]
    assert 0 < min(on_disk[3:]) >= max(on_disk[3:]) - 1


@st.composite
def situations(draw):
    free = draw(st.lists(st.floats(4, 140), min_size=1, max_size=4))
    integrated = draw(st.sampled_from([(), (), (0,)]))
    hardware = machine(*free, host_gib=draw(st.floats(16, 256)), integrated=integrated)
    names = st.sampled_from(["cpu", *(gpu.device for gpu in hardware.gpus)])
    devices = draw(st.lists(names, max_size=4))
    fractions = st.lists(st.integers(1, 9), min_size=len(devices), max_size=len(devices))
    return hardware, Options(
        devices=devices,
        split=draw(st.none() | fractions),
        gpu_vram=draw(st.none() | st.integers(16, 100)),
        host_ram=draw(st.none() | st.integers(8, 200)),
        pinned_ram=draw(st.none() | st.integers(0, 100)),
        ctx=draw(st.none() | st.integers(2, 1048576)),
        chunk=draw(st.none() | st.integers(1, 16384)),
        max_streams=draw(st.none() | st.integers(1, 128)),
    )


@settings(max_examples=30)
@given(situation=situations())
def test_every_plan_covers_each_layer_once_and_keeps_every_budget(flash, situation):
    hardware, options = situation
    try:
        placement = plan(flash, hardware, options)
    except DeviceError:
        reject()
    stages, capacity = placement.stages, placement.capacity
    assert [layer for stage in stages for layer in stage.layers] == list(range(43))
    assert [stage for stage in stages if stage.embedding] == [stages[0]]
    assert [stage for stage in stages if stage.head] == [stages[-1]]
    assert options.devices in ([], [stage.device for stage in stages])
    assert capacity.pages >= pages_for(capacity.ctx)
    assert options.ctx in (None, capacity.ctx)
    assert options.chunk in (None, capacity.chunk)
    assert options.max_streams in (None, capacity.slots)

    used = Counter()
    for stage in stages:
        assert stage.hot_experts + stage.cold_experts == 256 * len(stage.layers)
        assert stage.bytes == stage_bytes(flash, stage, capacity)
        used[stage.device] += stage.bytes
        neighbours = [each for each in stages if each.device == stage.device]
        assert {each.prompt_graphs for each in neighbours} == {stage.prompt_graphs}
        assert not (stage.prompt_graphs and stage.hybrid)
    assert all(used[stage.device] <= stage.budget for stage in stages)
    pinned = sum(stage.pinned_bytes for stage in stages)
    assert options.pinned_ram is None or pinned <= options.pinned_ram * GIB
    on_host = pinned + used["cpu"]
    for gpu in (gpu for gpu in hardware.gpus if used[gpu.device]):
        process = used[gpu.device] + GPU_OVERHEAD
        assert process <= min(gpu.free, (options.gpu_vram or 1000) * GIB)
        on_host += process * gpu.integrated
    assert on_host <= min(hardware.host_free, (options.host_ram or 1000) * GIB)


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_a_refusal_gives_the_true_shortfall_of_the_nearest_miss(flash, backend):
    options = Options(backend=backend)
    with pytest.raises(DeviceError, match=r"cuda:1 \(Card 1\).*--devices cpu") as refusal:
        plan(flash, machine(1, 6), options)
    short = float(re.search(r"([0-9.]+) GiB short", str(refusal.value))[1])
    assert plan(flash, machine(6 + short + 0.1), options).stages[0].device == "cuda:0"
    with pytest.raises(DeviceError):
        plan(flash, machine(6 + short - 0.1), options)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"gpu_vram": 6}, DeviceError, "dense weights.*raise --gpu-vram"),
        ({"gpu_vram": 12, "ctx": 1048576}, DeviceError, "lower or leave out --ctx"),
        ({"gpu_vram": 24, "backend": "reference"}, DeviceError, "use the triton backend"),
        ({"gpu_vram": [24, 24]}, OptionError, "one for each GPU, and has 2 for 1"),
        ({"host_ram": 1}, DeviceError, "--host-ram is 1.0 GiB"),
        ({"devices": "cpu", "host_ram": 0.1}, DeviceError, "process itself needs 512.0 MiB"),
        ({"devices": "cpu", "host_ram": 0.6}, DeviceError, "raise --host-ram"),
        ({"devices": "cuda:0,cpu", "split": [1000, 1]}, OptionError, "gives cpu none"),
        ({"devices": ["cpu"] * 44}, OptionError, "44 devices were named for only 43 layers"),
    ],
)
def test_a_refusal_names_the_flag_that_would_help(flash, options, error, cause):
    with pytest.raises(error, match=cause):
        plan(flash, machine(139), Options(**options))


def test_the_cpu_backend_is_only_for_the_cpu(flash):
    with pytest.raises(OptionError, match="cannot run on cuda:0"):
        plan(flash, machine(139), Options(backend="cpu"))
    exact = plan(flash, machine(139), Options(devices=["cpu"], roundings=False))
    assert exact.stages[0].backend == "reference"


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
        ({"devices": "cuda:0,cuda:1", "split": "1,1,1"}, "has 3 for 2"),
        ({"split": [22, 21]}, "none were named"),
        ({"devices": "cpu,cpu", "split": [1, 0]}, "numbers above 0"),
        ({"devices": "cpu,cpu", "split": "1,nan"}, "numbers above 0"),
        ({"gpu_vram": "24GB"}, "--gpu-vram takes a number of GiB"),
        ({"host_ram": -1}, "--host-ram takes"),
        ({"cold_experts": "disk"}, "--cold-experts takes"),
        ({"pinned_ram": "inf"}, "--pinned-ram takes"),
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


def cluster(flash, *machines, options=None, **worker):
    first, *rest = machines
    nodes = [Node(name="local", hardware=first, options=options or Options())]
    nodes += [
        Node(name=f"worker{index}", hardware=hardware, options=Options(), **worker)
        for index, hardware in enumerate(rest)
    ]
    return plan_cluster(flash, nodes)


def measured(hardware, **rates):
    return replace(hardware, gpus=tuple(replace(gpu, **rates) for gpu in hardware.gpus))


def test_a_fast_card_on_a_narrow_bus_gets_only_layers_that_it_holds_whole(flash):
    card = measured(machine(24), bandwidth=850e9, host_bandwidth=6e9)
    halo = measured(machine(120, integrated=[0]), bandwidth=220e9)
    placement = cluster(flash, card, halo).report.placement
    first, second = placement.stages
    assert (first.hybrid, second.hybrid) == (False, False)
    assert first.budget - first.bytes < 2 * LAYER_EXPERTS
    assert (first.layers.stop, second.layers.stop) == (second.layers.start, 43)
    assert placement.capacity.ctx == 131072


def test_nodes_that_are_nearly_alike_get_even_ranges(flash):
    nodes = [measured(machine(80), bandwidth=rate) for rate in (3000e9, 3010e9, 2990e9)]
    assert all(12 <= len(each.layers) <= 16 for each in cluster(flash, *nodes).layer_ranges)


def test_a_worker_keeps_the_layers_and_the_pool_that_it_holds(flash):
    held = (
        LayerRange(30, 43, True),
        Capacity(ctx=131072, chunk=8192, slots=32, pages=1500, prompt_steps=3),
    )
    found = cluster(flash, machine(140), machine(140), loaded=held)
    assert (found.layer_ranges[1], found.report.placement.capacity) == held


def test_each_node_spreads_its_layers_over_its_gpus_at_the_full_context(flash):
    machines = {"local": machine(*[24] * 4), "far": machine(*[24] * 4)}
    placement = plan_assumed(flash, machines, Options(ctx=2**20), "0:21").placement
    assert [layer for stage in placement.stages for layer in stage.layers] == list(range(43))
    assert [stage.node for stage in placement.stages] == ["local"] * 4 + ["far"] * 4
    assert [stage.head for stage in placement.stages] == [False] * 7 + [True]
    assert all(stage.bytes <= stage.budget and not stage.hybrid for stage in placement.stages)


@pytest.mark.parametrize(
    ("text", "coordinator", "cause"),
    [
        ("22", False, "FIRST:LAST"),
        ("22:43", False, "0 to 42"),
        ("22:21", False, "no range"),
        ("0:21", False, "overlaps"),
        ("1:21", True, "start at 0"),
        ("0:output", True, "nothing to a worker"),
    ],
)
def test_layers_that_cannot_work_are_refused(text, coordinator, cause):
    with pytest.raises(OptionError, match=cause):
        parse_layer_range(text, 43, coordinator=coordinator)


@pytest.mark.parametrize("gpus", [(), (24,), (139,)])
@pytest.mark.parametrize("host_ram", [16, 100, 400])
def test_the_prefix_cache_fits_in_what_the_plan_leaves_of_the_host(flash, gpus, host_ram):
    placement = plan(flash, machine(*gpus, host_gib=512), Options(host_ram=host_ram))
    [stage] = placement.stages
    taken = stage.pinned_bytes + (HOST_OVERHEAD if gpus else CPU_OVERHEAD + stage.bytes)
    assert GIB < placement.cache_bytes <= min((host_ram * GIB - taken) // 2, 32 * GIB)


def test_a_named_cache_size_comes_before_pinning_and_is_refused_past_the_budget(flash):
    placement = plan(flash, machine(24), Options(host_ram=80, kv_ram=40))
    assert placement.cache_bytes == 40 * GIB
    assert 0 < placement.stages[0].pinned_bytes <= 40 * GIB - HOST_OVERHEAD
    with pytest.raises(DeviceError, match=r"--kv-ram is 78\.0 GiB, and the model leaves 77\.0"):
        plan(flash, machine(139), Options(host_ram=80, kv_ram=78))


def test_only_an_engine_that_wants_a_cache_gets_memory_for_one(flash):
    assert plan(flash, machine(139), Options(prefix_cache=False)).cache_bytes is None
    assert plan(flash, machine(139), Options(), LayerRange(20, 43, True)).cache_bytes is None
    nodes = {"local": machine(60), "other": machine(60)}
    assert plan_assumed(flash, nodes, Options(kv_ram=5), None).placement.cache_bytes == 5 * GIB


def test_the_longest_context_is_not_reserved_for_each_slot(flash):
    capacity = plan(flash, machine(139), Options(ctx=2**20, pool_tokens=2**20)).capacity
    assert (capacity.slots, capacity.chunk) == (32, 8192)
    assert kv_cache_bytes(flash.config, range(43), capacity) < 4.5 * GIB
