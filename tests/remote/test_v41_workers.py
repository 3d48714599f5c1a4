"""V4.1 across processes, at cuts that carry entries, choices and candidates."""

import random
from unittest.mock import Mock

import pytest
import torch

import finback
from benchmarks.internals import free_cached_pages
from finback.core.placement import LayerRange
from finback.model.forward import HiddenStates
from finback.remote.hidden import HiddenCodec
from finback.remote.messages import Assignment
from finback.remote.peer import Peer
from finback.weights.checkpoint import open_checkpoint
from finback.weights.hub.sketch import sketch
from support.scripts import VOCAB
from support.stages import capacity_for

SIZES = {"ctx": 512, "chunk": 128, "max_streams": 1, "backend": "reference"}
PROMPT = random.Random(0).choices(range(VOCAB), k=260)


def behaviour(model):
    """A prompt that skips the decoder, and the same again with its pages restored."""
    answers = []
    for _ in range(2):
        generation = model.submit(PROMPT, max_tokens=3, seed=1, logprobs=2, ignore_eos=True)
        answers.append((list(generation), generation.cached_tokens))
        list(model.submit([7] * 5, max_tokens=1))
        free_cached_pages(model)
    assert [cached for _, cached in answers] == [0, 256]
    return answers


@pytest.mark.long
@pytest.mark.parametrize("layers", [("0:0", "1:2", "3:4"), ("0:1", "2:3", "4:output")])
def test_workers_give_the_same_bits_at_every_cut(v41_tiny, nodes, layers):
    with finback.load(v41_tiny, devices=["cpu"], **SIZES) as model:
        expected = behaviour(model)
    own, *others = layers
    for each in others:
        nodes.worker(v41_tiny, each, "--backend", "reference")
    with nodes.load(v41_tiny, own, **SIZES) as model:
        assert behaviour(model) == expected


def test_a_16_bit_link_rounds_only_the_streams(v41_tiny):
    assignment = Assignment(
        layer_range=LayerRange(3, 5, True),
        capacity=capacity_for(128),
        roundings=True,
        activation_bits=16,
    )
    codec = HiddenCodec(open_checkpoint(v41_tiny).config, 3, assignment)
    streams = torch.linspace(-9, 9, 1024, device="cpu").view(2, 512)
    others = torch.arange(-1, 2 * 55 - 1, dtype=torch.int32, device="cpu").view(2, 55)
    payload = codec.pack(HiddenStates(torch.cat([streams, others.view(torch.float32)], dim=1)))
    arrived = codec.unpack(payload, 2).values
    assert len(payload) == 2 * (2 * 512 + 4 * 55)
    assert torch.equal(arrived[:, :512], streams.bfloat16().float())
    assert torch.equal(arrived[:, 512:].view(torch.int32), others)


@pytest.mark.parametrize(("first", "minutes"), [(20, 15), (8, 99), (1, 183)])
def test_a_worker_may_spend_long_on_reading_its_engram_tables(monkeypatch, first, minutes):
    layers, link, clock = LayerRange(first, 40, True), Mock(), Mock(monotonic=lambda: 0)
    sizes = {"capacity": capacity_for(128), "roundings": True, "activation_bits": 32}
    monkeypatch.setattr("finback.remote.peer.time", clock)
    peer = Peer("worker", None, layers, link)
    peer.assign(sketch("v41-q2").config, Assignment(layer_range=layers, **sizes))
    for waited in (minutes, minutes + 1):
        clock.monotonic = Mock(return_value=60 * waited)
        peer.drop_if_stuck()
        assert link.drop.called == (waited > minutes)
