"""Driving a stage without an engine."""

from contextlib import closing

import pytest
import torch

from finback.core.batch import Span, pages_for
from finback.core.placement import Capacity, StagePlacement
from finback.stage.local import LocalStage
from finback.weights.checkpoint import open_checkpoint

CPU = pytest.param("cpu", id="cpu")
GPU = pytest.param("cuda:0", id="gpu", marks=pytest.mark.gpu)


def open_stage(path, device="cpu", *, ctx=1024, layers=None, backend=None, roundings=True, slots=4):
    checkpoint = open_checkpoint(path)
    layers = range(checkpoint.config.layers) if layers is None else layers
    placement = StagePlacement(
        device=device,
        layers=layers,
        embedding=layers.start == 0,
        head=layers.stop == checkpoint.config.layers,
        backend=backend or ("reference" if device == "cpu" else "triton"),
        bytes=0,
        budget=0,
    )
    capacity = Capacity(ctx=ctx, chunk=ctx, slots=slots, pages=slots * pages_for(ctx))
    return closing(LocalStage(checkpoint, placement, capacity, roundings=roundings))


def span(tokens, start=0, *, slot=0, slots=4, **wanted):
    """Slots take pages in turn, so that no sequence's pages are adjacent."""
    pages = tuple(slot + slots * page for page in range(pages_for(start + len(tokens))))
    return Span(slot=slot, start=start, tokens=tokens, pages=pages, **wanted)


def step_through(stages, batch):
    streams = None
    for stage in stages:
        launched = stage.step(batch, streams)
        results, streams = launched.result(), launched.streams
    return results


def logits_of(stages, tokens, chunk=None, *, start=0, slot=0):
    chunk = chunk or len(tokens)
    spans = (
        span(tokens[at : at + chunk], start + at, slot=slot, wants_logits=True)
        for at in range(0, len(tokens), chunk)
    )
    return torch.cat([step_through(stages, [each])[0].logits for each in spans])
