"""Faults to plant in kernels and graphs, and stand-ins that let the CPU play a card."""

import contextlib
from dataclasses import replace

import torch

from finback.core.pausable import finish
from finback.doctor.card_record import Card
from finback.ops.reference.backend import ReferenceOps
from finback.ops.triton.launcher import Launcher, Target
from finback.stage.runner.cuda_graphs import GraphRecorder
from finback.stage.runner.model_runner import ModelRunner
from finback.weights.formats import F16, Q8_0

CARD = Card(name="Test card", driver="1", torch="2", triton="3", source="4", hip=False)


class QuickOps(ReferenceOps):
    """The reference in the place of the Triton backend, whose interpreter takes minutes."""

    def __init__(self, config, device, choice=None):
        super().__init__(config, device)
        self.launch, self.choice = Launcher(Target.of(device), device), choice

    def warm_up_sizes(self, chunk):
        return [size for size in (1, 64) if size < chunk] + [chunk]


def quick_to_interpret(checkpoint):
    """Returns a checkpoint's shapes in plain formats, with one expert for each token."""
    tensors = dict(checkpoint.tensors)
    for name, tensor in checkpoint.tensors.items():
        if "_exps" in name:
            tensors[name] = replace(tensor, format=Q8_0)
        elif tensor.format == Q8_0:
            tensors[name] = replace(tensor, format=F16)
        elif "tid2eid" in name:
            tensors[name] = replace(tensor, shape=(tensor.shape[0], 1))
    return replace(checkpoint, config=replace(checkpoint.config, experts_used=1), tensors=tensors)


def spoil(monkeypatch, owner, op, change, when=lambda ops: True):
    """Makes an op return `change(result, *operands)`, if `when` holds for its ops."""
    right = getattr(owner, op)

    def wrong(ops, *operands, **options):
        result = right(ops, *operands, **options)
        return change(result, *operands) if when(ops) else result

    monkeypatch.setattr(owner, op, wrong)


def stale_replays(monkeypatch, sizes):
    """Makes the graphs of some sizes read the inputs that were uploaded a step earlier."""
    replay, earlier = ModelRunner._replay, {}

    def stale(runner, graph, hidden, saves):
        words = graph.inputs.words
        if len(graph.inputs.tokens) in sizes:
            uploaded = words.clone()
            words.copy_(earlier.get(words.data_ptr(), uploaded))
            earlier[words.data_ptr()] = uploaded
        return replay(runner, graph, hidden, saves)

    monkeypatch.setattr(ModelRunner, "_replay", stale)


def capture_on_the_cpu(monkeypatch, runner):
    """Gives a runner graphs that, as real ones do, read and write the same tensors each time."""
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "Stream", lambda *_, **__: None)
        patch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        patch.setattr(GraphRecorder, "capturing", lambda _: contextlib.nullcontext())
        runner.pad_steps()
        runner.capture(GraphRecorder(), prompt_graphs=False)

    def replay(graph):
        hidden = replace(graph.outputs.hidden, values=graph.hidden.clone())
        outputs = finish(runner._run(graph.inputs, hidden, runner._capacity.ctx))
        graph.outputs.hidden.values.copy_(outputs.hidden.values)
        if outputs.logits is not None:
            graph.outputs.logits.copy_(outputs.logits)
            graph.outputs.tokens.copy_(outputs.tokens)

    for size, graph in runner._graphs.items():
        runner._graphs[size] = replace(graph, replay=lambda graph=graph: replay(graph))
