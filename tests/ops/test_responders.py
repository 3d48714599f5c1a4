"""The CPU's answers to a doorbell, from real threads. The tests ring as a GPU would."""

import mmap
import os
import random
import threading
import time
from contextlib import closing

import pytest
import torch

from finback.core import cgroups
from finback.ops import doorbell
from finback.ops.cpu import read_service
from finback.ops.cpu.expert_service import ExpertService
from finback.ops.cpu.read_service import ReadService, StoredMatrix
from finback.ops.cpu.responders import Responders, default_threads
from finback.ops.operands import Experts, Routing
from finback.weights.direct import BLOCK, DirectReader
from finback.weights.formats import F16, IQ2_XXS, Q2_K, Q8_0
from support.twins import Twins


@pytest.fixture(scope="module")
def host():
    return Twins("simd")


def zeros(*shape, dtype):
    return torch.zeros(shape, dtype=dtype, device="cpu")


def request(bell, layer, count):
    words, deadline = bell.numpy(), time.monotonic() + 60
    words[doorbell.LAYER], words[doorbell.COUNT] = layer, count
    words[doorbell.RUNG] += 1
    while words[doorbell.ANSWERED] != words[doorbell.RUNG]:
        assert time.monotonic() < deadline
        os.sched_yield()


@pytest.mark.parametrize(
    ("formats", "threads"),
    [((IQ2_XXS, IQ2_XXS, Q2_K), 5), ((F16, Q8_0, F16), 1)],
    ids=["q2", "mix"],
)
def test_each_job_gets_the_bits_of_its_token_alone(host, formats, threads):
    """Two layers alternate, and each request finds what the one before left in the scratch."""
    shapes, used = [(256, 512), (256, 512), (512, 256)], host.config.experts_used
    parts = list(zip(formats, shapes, strict=True))
    layers = [Experts(*(host.matrix(f, 9, *shape) for f, shape in parts), 10.0) for _ in range(2)]
    x, outputs = host.inputs(20, 512), host.normal(20, used, 512)
    routing = Routing(zeros(20, used, dtype=torch.int32), host.normal(20, used))
    bell, launcher = zeros(doorbell.WORDS, dtype=torch.int64), host.kernels.launcher
    service = ExpertService(launcher, bell, x, routing, outputs, 256)
    numbers = [service.add_layer(experts) for experts in layers]
    with closing(Responders(launcher, [service], threads)):
        for call, num_tokens in enumerate([20, 1, 7, 20, 2] * 4):
            x.copy_(host.inputs(20, 512))
            chosen, skipped = host.integers(9, 20, used).int(), host.integers(3, 20, used) == 0
            skipped[num_tokens:], skipped[0, 0] = True, False
            alone = [
                host.kernels.moe(x[[n]], layers[call % 2], Routing(chosen[[n]], weights[None]))
                for n, weights in enumerate(routing.weights)
            ]
            expected = torch.where(skipped[..., None], outputs, torch.cat(alone))
            routing.experts.copy_(chosen)[:num_tokens].masked_fill_(skipped[:num_tokens], -1)
            request(bell, numbers[call % 2], num_tokens)
            assert torch.equal(outputs, expected)
            assert bell[doorbell.NANOSECONDS] > 0
    assert not [each for each in threading.enumerate() if each.name == "finback-responder"]


@pytest.mark.parametrize("offset", [0, BLOCK + 96])
@pytest.mark.parametrize("readable", [True, False], ids=["by-pread", "by-the-slow-read"])
def test_reads_fill_their_slots_and_nothing_beside_them(host, tmp_path, offset, readable):
    """The file ends inside a block, and only the first matrix's experts are whole blocks."""
    sizes, choices = (
        [2 * read_service.INSTALLMENT_BYTES + BLOCK, 3000, BLOCK + 32],
        random.Random(0),
    )
    path, content = tmp_path / "experts", choices.randbytes(offset + 6 * sum(sizes))
    path.write_bytes(content)
    stored, slowly = torch.frombuffer(bytearray(content), dtype=torch.uint8), []
    bell, requests = zeros(doorbell.WORDS, dtype=torch.int64), zeros(4, 2, dtype=torch.int32)
    service, matrices, models = ReadService(host.kernels.launcher, bell, requests), [], []
    with DirectReader() as files:
        for size in sizes:
            pages = torch.frombuffer(mmap.mmap(-1, 5 * size + 2 * BLOCK), dtype=torch.uint8)
            rows, tensor = pages[offset % BLOCK :][: 5 * size].view(5, size), stored[offset:]

            def slow_read(out, start, tensor=tensor):
                out[:] = tensor[start : start + len(out)].numpy()
                slowly.append(start)

            descriptor = files.descriptor(path) if readable else -1
            matrices.append(StoredMatrix(descriptor, offset, rows[:3], rows[3:], slow_read))
            models.append((pages, pages.clone(), offset % BLOCK, tensor, size))
            offset += 6 * size
        layer = service.add_layer(matrices)
        with closing(Responders(host.kernels.launcher, [service], 3)):
            for count in (1, 4, 2, 3, 4):
                experts, rows = choices.sample(range(6), count), choices.sample(range(5), count)
                for read, (expert, row) in enumerate(zip(experts, rows, strict=True)):
                    requests[read, 0] = expert
                    requests[read, 1] = row if row < 3 else doorbell.FIRST_SPARE - (row - 3)
                    for _, model, start, tensor, size in models:
                        model[start + row * size :][:size] = tensor[expert * size :][:size]
                request(bell, layer, count)
                assert all(torch.equal(pages, model) for pages, model, *_ in models)
    assert bool(slowly) != readable


@pytest.mark.parametrize(("quotas", "threads"), [([], 24), ([8, 6], 4), ([1], 1)])
def test_the_threads_leave_some_of_a_cpu_quota(monkeypatch, quotas, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(48)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 24)
    monkeypatch.setattr(cgroups, "cpu_quotas", lambda: quotas)
    assert default_threads() == threads
