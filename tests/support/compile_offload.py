"""Launches each of expert offload's kernels once, for `compile_kernels` to compile."""

import torch

from finback.ops.operands import Held, Routing, Step
from finback.ops.triton import doorbell, handover, host_rows, host_slots, residency, transfers
from support.residency import handover_on, reads_on, residency_on


def launch_offload_kernels(ops, experts, config):
    def zeros(*shape, dtype=torch.int32):
        return torch.zeros(shape, dtype=dtype)

    count, used, launch = config.experts, config.experts_used, ops.launch
    state, words = residency_on(launch.device, count), zeros(count)
    step, chosen = Step(zeros(1), zeros(1, 4), zeros(1, 1), 1), zeros(1, used)
    residency.plan_prefetch(launch, state, chosen, step, 0, 0.5)
    residency.plan_moves(launch, state, chosen, step, residency.Staging(0, 0, 1), 1, adapts=True)
    residency.plan_all(launch, state, step, residency.Staging(0, 0, 1), 1)
    residency.count_uses(launch, state, chosen, step)
    reads = reads_on(launch.device, count, 1)
    host_slots.ask(launch, reads, state, words, range(1), 0, in_step=True)
    doorbell.ring_with(launch, reads.bell, words, words)
    host_slots.plan_swaps(launch, state, words, 1)
    matrices = (experts.gate, experts.up, experts.down)
    records = torch.cat([matrix.data for matrix in matrices], dim=1)
    formats = [matrix.format for matrix in matrices]
    pool = transfers.experts_over(records, formats, config.expert_size, config.hidden_size)
    transfers.fetch(launch, [records] * 3, [records] * 3, words, pool, words, range(1))
    host_rows.gather_rows(launch, records, words)
    transfers.promote(launch, pool, words)
    x, routing = zeros(1, config.hidden_size).half(), Routing(chosen, chosen.float(), step.places)
    host = handover_on(launch.device, 1, used, config.hidden_size)
    handover.hand_over(launch, host, x, routing, state, 0)
    outputs = ops.moe(x, pool, routing)
    handover.take_back(launch, host, routing, state, outputs)
    ops.sum_parts(outputs, Held(chosen, range(1)))
    transfers.keep_tranche(launch, words, chosen, outputs, outputs)
