"""Driving a stage without an engine."""

import itertools
import random
from contextlib import closing

import pytest
import torch

from finback.core.batch import LAST_SAMPLED, Span, pages_for
from finback.core.placement import Capacity, Placement, StagePlacement
from finback.core.sampling import Sampling
from finback.stage.assemble import open_stages
from finback.stage.local import LocalStage
from finback.weights.checkpoint import open_checkpoint

CPU = pytest.param("cpu", id="cpu")
GPU = pytest.param("cuda:0", id="gpu", marks=pytest.mark.gpu)


def place_layers(checkpoint, device, layers, backend=None, **more):
    more.setdefault("host_embedding", layers.start == 0 and bool(more.get("cold_experts")))
    more.setdefault("prompt_graphs", device != "cpu" and not more.get("cold_experts"))
    return StagePlacement(
        device=device,
        layers=layers,
        embedding=layers.start == 0,
        head=layers.stop == checkpoint.config.layers,
        backend=backend or ("reference" if device == "cpu" else "triton"),
        bytes=0,
        budget=0,
        **more,
    )


def capacity_for(ctx, slots=4, chunk=None):
    return Capacity(ctx=ctx, chunk=chunk or ctx, slots=slots, pages=slots * pages_for(ctx))


def open_stage(
    path,
    device="cpu",
    *,
    ctx=1024,
    chunk=None,
    layers=None,
    cold=0,
    pinned=2**40,
    assists=False,
    exact=True,
    direct=True,
    backend=None,
    **options,
):
    checkpoint = open_checkpoint(path)
    layers = range(checkpoint.config.layers) if layers is None else layers
    placement = place_layers(
        checkpoint,
        device,
        layers,
        backend,
        cold_experts=cold,
        pinned_bytes=pinned,
        cpu_assists=assists,
        exact_assist=exact,
        direct_reads=direct,
    )
    return closing(LocalStage(checkpoint, placement, capacity_for(ctx, chunk=chunk), **options))


def open_split(path, devices, cuts, *, ctx=1024, **more):
    checkpoint = open_checkpoint(path)
    edges = itertools.pairwise([0, *cuts, checkpoint.config.layers])
    stages = tuple(
        place_layers(checkpoint, device, range(*edge), **more)
        for device, edge in zip(devices, edges, strict=True)
    )
    placement = Placement(stages=stages, capacity=capacity_for(ctx), reason="")
    return closing(open_stages(checkpoint, placement))


def text(length, seed=0):
    return random.Random(seed).choices(range(1024), k=length)


def span(tokens, start=0, *, slot=0, slots=4, **wanted):
    """Slots take pages in turn, so that no sequence's pages are adjacent."""
    pages = tuple(slot + slots * page for page in range(pages_for(start + len(tokens))))
    return Span(slot=slot, start=start, tokens=tokens, pages=pages, **wanted)


def logits_of(stage, tokens, chunk=None, *, start=0, slot=0):
    """Launches every chunk before it reads any, as an engine does with a prompt."""
    chunk = chunk or len(tokens)
    launched = [
        stage.step([span(tokens[at : at + chunk], start + at, slot=slot, wants_logits=True)])
        for at in range(0, len(tokens), chunk)
    ]
    return torch.cat([step.result()[0].logits for step in launched])


def sampled_after(stage, prompt, count, *, slot=0):
    """Tokens with their log-probabilities, each step launched before the last one is read."""
    options = {"slot": slot, "sampling": Sampling(seed=1, logprobs=2)}
    launched = [stage.step([span(prompt, **options)])]
    for position in range(len(prompt), len(prompt) + count - 1):
        launched.append(stage.step([span([LAST_SAMPLED], position, **options)]))
    return [step.result()[0].tokens[0] for step in launched]
