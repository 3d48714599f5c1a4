"""Every Triton kernel at awkward sizes, and at the very ends of its operands.

A memory checker runs this file on a GPU, so it captures no CUDA graph and compiles few kernels.
"""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from finback.core.batch import PAGE_TOKENS, pages_for
from finback.core.progress import no_progress
from finback.model.kv_layout import SPARE_POSITIONS
from finback.ops import doorbell
from finback.ops.operands import (
    Compressor,
    Experts,
    Held,
    HyperConnection,
    PagedKV,
    Recent,
    Residual,
    Router,
    Routing,
    SamplingBatch,
)
from finback.ops.triton import handover, host_rows, host_slots, residency, transfers
from finback.ops.triton.backend import TritonOps
from finback.ops.triton.doorbell import ring_with
from finback.ops.triton.launcher import Launcher, Target
from finback.ops.triton.matrices import MAX_SPLIT_K_TOKENS
from finback.ops.triton.routing import divide_by_jobs
from finback.ops.triton.topk import FOLD
from finback.weights.formats import F16, IQ2_XXS, Q2_K, Q8_0
from support.residency import handover_on, reads_on, residency_on
from support.twins import (
    FLASH,
    INTERPRETED,
    MATRIX_FORMATS,
    OTHER_TARGETS,
    Twins,
    error,
    kernels_for,
)

TOKEN_COUNTS = (1, 7, 9, 65, 129)
HOT = 2  # hot experts, to which no token is routed


class StrictLauncher(Launcher):
    """A launcher that notes its kernels, and fills scratch with NaN (as f16) or huge numbers."""

    def __init__(self, target, device):
        super().__init__(target, device)
        self.launched = set()

    def __call__(self, kernel, *args, **options):
        self.launched.add(kernel.__name__)
        if self.device.type == "cuda" or not self.compile_only:  # Gluon has no interpreter
            super().__call__(kernel, *args, **options)

    def empty(self, *shape, **options):
        scratch = super().empty(*shape, **options)
        if not self.compile_only:
            scratch.view(torch.uint8).fill_(127)
        return scratch


class Edges(Twins):
    """`Twins` on a `StrictLauncher`, with steps that reach the ends of the KV cache."""

    def __init__(self, kind, target=None):
        super().__init__(kind)
        self.on_gpu, target = kind != "cpu", target or OTHER_TARGETS.get(kind)
        if target and target.hopper_kernels:  # its attention kernels are written for these shapes
            self.config = replace(self.config, heads=FLASH.heads, head_dim=FLASH.head_dim)
        self.launch = StrictLauncher(target or Target.of(self.device), self.device)
        self.kernels = TritonOps(self.config, self.device, launch=self.launch)

    def agree(self, found, expected, within=0):
        """Asserts that `found` matches `expected()`, unless the kernels are only being compiled."""
        if self.launch.compile_only:
            return
        assert error(found, expected()) < within if within else torch.equal(found, expected())

    def tensor(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def last_step(self, num_tokens):
        """Returns a step whose first token is the last of the last slot's last page.

        The next three see one more KV entry than two of the indexer's blocks (a batch on Hopper),
        its top-k and the window hold.
        """
        top_k = self.config.index_top_k
        block = FOLD * triton.next_power_of_2(top_k)
        past = [4 * (most + 1) - 1 for most in (2 * block, top_k)]
        alone = [pages_for(past[0] + 1) * PAGE_TOKENS - 1, *past, self.config.window]
        step = self.step(
            [*((position, 1) for position in alone), (0, num_tokens - len(alone))][:num_tokens]
        )
        in_order = self.tensor(range(step.page_table.numel())).view_as(step.page_table)
        return replace(step, page_table=in_order)


def check_mhc(twins, num_tokens):
    width, ops, reference = twins.config.hidden_size, twins.kernels, twins.reference
    outputs = (
        twins.normal(num_tokens, twins.config.experts_used, width),
        twins.normal(num_tokens, 1, width),
    )
    residual = Residual(twins.normal(num_tokens, 4, width), twins.normal(num_tokens, 5, 4), outputs)
    fn = (twins.normal(24, 4 * width) / width**0.5).half()
    hc = HyperConnection(fn, twins.normal(24), twins.normal(3), twins.normal(width))
    x, started = ops.hc_pre(replace(residual, hidden=residual.hidden.clone()), hc)
    twins.agree(x, lambda: reference.hc_pre(residual, hc)[0], 1e-3)
    mixing = ops.hc_mixing(started, hc).mixing
    twins.agree(mixing, lambda: reference.hc_pre(residual, hc)[1].mixing, 1e-3)


def check_linear(twins, num_tokens):
    """Checks grouped matrices, and outputs that fill no tile. Each format is tried once."""
    config, shapes = twins.config, [(F16, 1, 40, 512)]
    if num_tokens == max(TOKEN_COUNTS):
        num_tokens = MAX_SPLIT_K_TOKENS + 1
    if twins.on_gpu and num_tokens == 7:
        shapes = [(format, 1, 40, 512) for format in MATRIX_FORMATS]
    inputs = config.heads * config.head_dim // config.out_groups
    shapes.append((Q8_0 if twins.on_gpu else F16, config.out_groups, config.out_rank, inputs))
    for format, *shape in shapes:
        matrix, x = twins.matrix(format, *shape), twins.inputs(num_tokens, shape[0] * shape[2])
        found = twins.kernels.linear(x, twins.kernels.pack(matrix))
        twins.agree(found, lambda x=x, m=matrix: twins.reference.linear(x.float(), m), 2e-3)


def check_attention(twins, num_tokens):
    config, step, ops = twins.config, twins.last_step(num_tokens), twins.kernels
    cos_sin, gain = twins.cos_sin(step, 4).token, twins.normal(config.head_dim)
    window = twins.recent(step, config.window + SPARE_POSITIONS, config.head_dim, torch.float16)
    window = replace(window, fresh=ops.window_kv(window.fresh.float(), gain, cos_sin))
    keys = twins.paged(step, 4, config.index_dim, twins.key_codec)
    index_queries = twins.inputs(num_tokens, config.index_heads * config.index_dim)
    topk_indices = ops.indexer_topk(
        index_queries, twins.normal(num_tokens, config.index_heads), cos_sin, keys, step
    )
    listed = twins.tensor(range(config.index_top_k)) < (step.places[:, :1] + 1) // 4

    queries = twins.inputs(num_tokens, config.heads * config.head_dim)
    paged = twins.paged(step, 4, config.head_dim, twins.kv_codec)
    operands = (twins.normal(config.heads), cos_sin, window, paged)
    twins.agree(
        ops.attend(queries, *operands, topk_indices, step),
        lambda: twins.reference.attend(queries.float(), *operands, topk_indices * listed, step),
        2e-3,
    )
    if twins.on_gpu or num_tokens < 9:  # the interpreter is slow
        paged = twins.paged(step, 128, config.head_dim, twins.kv_codec)
        without_topk = (*operands[:-1], paged, None, step)
        found = ops.attend(queries, *without_topk)
        twins.agree(found, lambda: twins.reference.attend(queries.float(), *without_topk), 2e-3)


def check_pooling(twins, num_tokens):
    for kind, ratio in [("kv", 4), ("kv", 128), ("keys", 4)]:
        check_compressor(twins, twins.last_step(num_tokens), kind, ratio)


def check_compressor(twins, step, kind, ratio):
    width = twins.config.head_dim if kind == "kv" else twins.config.index_dim
    codec, groups = twins.kv_codec if kind == "kv" else twins.key_codec, 2 if ratio == 4 else 1
    values, gates = (
        twins.recent(step, groups * ratio + SPARE_POSITIONS, groups * width) for _ in "ab"
    )
    compressor = Compressor(ratio, twins.normal(ratio, groups * width), twins.normal(width))
    before = twins.paged(step, ratio, width, codec)

    def pool_after(ops):
        paged = PagedKV(before.values.clone(), before.exponents.clone(), ratio)
        operands = (compressor, twins.cos_sin(step, ratio).group, paged, step)
        getattr(ops, f"compress_{kind}")(values, gates, *operands)
        return codec.decode(paged.values, paged.exponents).flatten(0, 1)

    def ring_after(ops):
        recent = Recent(values.fresh, values.ring.clone())
        ops.store_window([recent], step)
        return recent.ring.nan_to_num()

    twins.agree(pool_after(twins.kernels), lambda: pool_after(twins.reference), 0.1)
    twins.agree(ring_after(twins.kernels), lambda: ring_after(twins.reference))


def check_routing_and_sampling(twins, num_tokens):
    config, ops, reference = twins.config, twins.kernels, twins.reference
    logits, tokens = (
        twins.normal(num_tokens, config.experts),
        twins.tensor([config.vocab - 1] * num_tokens),
    )
    table = twins.integers(config.experts, config.vocab, config.experts_used)
    for router in (Router(twins.normal(config.experts), None), Router(None, table)):
        found = ops.route(logits, router, tokens).weights
        twins.agree(found, lambda r=router: reference.route(logits, r, tokens).weights, 1e-5)

    num_tokens = num_tokens if twins.on_gpu else min(num_tokens, 2)
    logits = twins.normal(num_tokens, config.vocab)
    logits[0, -1] = 20
    options = twins.tensor([[1, 0.9, 0, 0]] * num_tokens, torch.float32)
    batch = SamplingBatch(
        twins.tensor([[50, position, 1, 2] for position in range(num_tokens)]), options
    )
    twins.agree(ops.sample(logits, batch), lambda: reference.sample(logits, batch))


def check_integer_experts(twins, num_tokens):
    if twins.on_gpu or twins.launch.compile_only:
        check_experts(twins, num_tokens, (IQ2_XXS, IQ2_XXS, Q2_K), 24)
    elif num_tokens < 9:  # the interpreter is slow
        check_experts(twins, num_tokens, [Q8_0] * 3, 5)


def check_float_experts(twins, num_tokens):
    check_experts(twins, num_tokens, [F16] * 3, 9 if twins.on_gpu else 5)


def check_experts(twins, num_tokens, formats, count):
    """Checks resident experts and an expert cache, so few that 129 tokens fill large blocks."""
    config, ops = twins.config, twins.kernels
    hidden_size, used = config.hidden_size, config.experts_used
    expert_size = max(config.expert_size, formats[2].block_values)
    shapes = [(expert_size, hidden_size), (expert_size, hidden_size), (hidden_size, expert_size)]
    stored = [twins.matrix(f, count, *shape) for f, shape in zip(formats, shapes, strict=True)]
    scores = twins.normal(num_tokens, count - HOT)
    scores[0, -1] = 9
    routing = Routing(
        HOT + scores.topk(used).indices.int(), 1 + twins.normal(num_tokens, used).abs()
    )
    x, plain = twins.inputs(num_tokens, hidden_size), Experts(*stored, 10.0)
    found = ops.moe(x, Experts(*map(ops.pack, stored), 10.0), routing).float()
    tolerance = 5e-3 if formats[0] == F16 else 0.05  # int8 inputs have a closer twin of their own
    twins.agree(found, lambda: twins.reference.moe(x.float(), plain, routing), tolerance)

    launch, step, routed = twins.launch, twins.step([(0, num_tokens)]), routing.experts
    state, reads = residency_on(twins.device, count, HOT), reads_on(twins.device, count, 2)
    host = handover_on(twins.device, num_tokens, routed.shape[1], hidden_size)
    routing = replace(routing, places=step.places)
    state.on_cpu[HOT:], state.cpu_seconds[0] = 0, 1
    host.bell.words[doorbell.ANSWERED] = reads.bell.words[doorbell.ANSWERED] = 1
    handover.hand_over(launch, host, x, routing, state, 0)
    taken = found.clone()
    handover.take_back(launch, host, routing, state, taken)
    twins.agree(taken, lambda: found * (routed < HOT)[..., None])

    sources = [each.data.cpu().pin_memory() if twins.on_gpu else each.data for each in stored]
    members, staging = twins.tensor(list(range(count))), residency.Staging(HOT + 1, HOT + 1, count)
    records = stored[0].data.new_zeros(count + 1, sum(each.data.shape[1] for each in stored))
    pool = transfers.experts_over(records, formats, expert_size, hidden_size)
    residency.plan_prefetch(launch, state, routing.experts[:1], step, HOT, 0.0)
    transfers.fetch(launch, sources, sources, members, pool, state.prefetch, range(1))
    residency.plan_moves(
        launch, state, routing.experts, step, staging, 1, adapts=num_tokens < 65, predicted=True
    )
    transfers.promote(launch, pool, state.prefetch)
    transfers.fetch(launch, sources, sources, members, pool, state.moves, range(count))
    cached = ops.moe(x, replace(pool, limit=10.0, slots=state.slots[0]), routing)
    kept_jobs = torch.zeros_like(cached)
    transfers.keep_tranche(launch, state.slots[0], routing.experts, cached, kept_jobs)
    twins.agree(kept_jobs.float(), lambda: found)
    residency.plan_all(launch, state, step, staging, 1)
    if launch.target.hopper_kernels:  # which `moe` uses only among many more experts
        divide_by_jobs(launch, plain, routing, 4)
    residency.count_uses(launch, state, routed, step)
    state.host_slot[-1] = -1
    host_slots.ask(launch, reads, state, twins.tensor([1, count - 1, 0]), range(2), 0, in_step=True)
    host_slots.plan_swaps(launch, replace(state, anchors=0), twins.tensor([0] * 5), 2)
    rows = host_rows.gather_rows(launch, sources[0], members[-2:].clone())
    assert rows.shape == stored[0].data[-2:].shape


def check_shared_expert(twins, num_tokens):
    hidden_size, expert_size = twins.config.hidden_size, twins.config.expert_size
    shapes = [(expert_size, hidden_size), (expert_size, hidden_size), (hidden_size, expert_size)]
    stored = [twins.matrix(Q8_0 if twins.on_gpu else F16, 1, *shape) for shape in shapes]
    x, plain = twins.inputs(num_tokens, hidden_size), Experts(*stored, 10.0)
    found = twins.kernels.moe(x, Experts(*map(twins.kernels.pack, stored), 10.0), None)
    twins.agree(found, lambda: twins.reference.moe(x.float(), plain, None), 5e-3)


def check_doorbell(twins, num_tokens):
    numbers = twins.integers(2**31 - 1, 24 * num_tokens)
    reads = reads_on(twins.device, 1, len(numbers) // 2)
    request, bell = reads.requests.view(-1), reads.bell
    ring_with(twins.launch, bell, numbers, request)
    bell.state.tolist()  # which waits for the kernel
    twins.agree(request, numbers.cpu)
    counts = bell.words[[doorbell.RUNG, doorbell.COUNT]]
    twins.agree(counts, lambda: counts.new_tensor([1, len(numbers)]))


def check_partial_sums(twins, num_tokens):
    used, width = twins.config.experts_used, twins.config.hidden_size
    by_rank = twins.normal(1, 8, num_tokens * width)
    twins.agree(twins.kernels.sum_parts(by_rank), lambda: twins.reference.sum_parts(by_rank))
    held = Held(twins.integers(4, num_tokens, used), range(1, 3))
    outputs = twins.normal(num_tokens, used, width)
    outputs[(held.chosen == 0) | (held.chosen == 3)] = torch.nan
    found = twins.kernels.sum_parts(outputs, held)
    twins.agree(found, lambda: twins.reference.sum_parts(outputs.nan_to_num(0)))


CHECKS = {
    "partial-sums": check_partial_sums,
    "doorbell": check_doorbell,
    "mhc": check_mhc,
    "linear": check_linear,
    "attention": check_attention,
    "pooling": check_pooling,
    "routing-and-sampling": check_routing_and_sampling,
    "integer-experts": check_integer_experts,
    "float-experts": check_float_experts,
    "shared-expert": check_shared_expert,
}


@pytest.mark.parametrize(
    "kind", [pytest.param("cpu", marks=INTERPRETED), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_the_checks_launch_every_kernel(kind):
    """On a GPU this also compiles them, on all cores, for the tests that follow."""
    twins = Edges(kind, Target.named("cuda", 90) if kind == "cpu" else None)
    with twins.kernels.compiling(no_progress):
        for check in CHECKS.values():
            for num_tokens in TOKEN_COUNTS:
                check(twins, num_tokens)
    only_at_full_width = set() if twins.on_gpu else {"hc_pre_cluster_kernel"}
    assert twins.launch.launched == kernels_for(twins.launch.target) - only_at_full_width


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize(
    ("kind", "num_tokens"),
    [
        *(
            pytest.param("cpu", num_tokens, marks=[INTERPRETED, pytest.mark.long])
            for num_tokens in TOKEN_COUNTS
        ),
        # Ampere's settings bring in the portable kernels that Hopper replaces.
        *(
            pytest.param(kind, num_tokens, marks=pytest.mark.gpu)
            for kind in ("gpu", "ampere")
            for num_tokens in TOKEN_COUNTS
        ),
    ],
)
def test_at_the_edges(kind, num_tokens, name):
    CHECKS[name](Edges(kind), num_tokens)


@triton.jit
def _touch(x, offset, ACCESS: tl.constexpr):
    if ACCESS == "load":
        tl.load(x + offset)
    elif ACCESS == "store":
        tl.store(x + offset + tl.arange(0, 2), 1, mask=tl.arange(0, 2) == 0)
    else:
        tl.atomic_add(x + offset, 1)


@INTERPRETED
@pytest.mark.parametrize("access", ["load", "store", "atomic"])
def test_the_interpreter_catches_an_overrun_even_within_the_storage(access):
    view = torch.zeros(4, 8, dtype=torch.int32, device="cpu")[1:3, :5]
    for inside in (0, 4, 8, 12):
        _touch[(1,)](view, inside, access)
    for outside in (-4, 5, 13, 16):
        with pytest.raises(triton.TritonError, match=f"4 bytes at offset {4 * outside} "):
            _touch[(1,)](view, outside, access)
