"""Puts a stage's weights and state on its device."""

import torch
from torch import Tensor

from finback.core.placement import Capacity, StagePlacement
from finback.core.progress import Progress
from finback.model.forward import Transformer
from finback.model.layout import layer_layout
from finback.model.rotary import Rotary
from finback.model.state import allocate_state
from finback.model.weights import WeightLoader
from finback.ops.interface import Ops
from finback.stage.reader import open_reader
from finback.weights.checkpoint import Checkpoint, TensorInfo


def load_model(
    checkpoint: Checkpoint,
    placement: StagePlacement,
    capacity: Capacity,
    ops: Ops,
    roundings: bool,
    progress: Progress,
) -> Transformer:
    config, device = checkpoint.config, torch.device(placement.device)
    needed = checkpoint.require(
        placement.layers, embedding=placement.embedding, head=placement.head
    )
    total, done = sum(tensor.nbytes for tensor in needed), 0
    with open_reader(device) as read:

        def read_and_report(tensor: TensorInfo) -> Tensor:
            nonlocal done
            data = read(tensor)
            done += tensor.nbytes
            progress("Loading weights", done, total)
            return data

        loader = WeightLoader(checkpoint, ops, read_and_report)
        embedding = loader.embedding() if placement.embedding else None
        layers = [loader.layer(index) for index in placement.layers]
        head = loader.head() if placement.head else None
    states = [
        allocate_state(layer_layout(config, index, roundings=roundings), capacity, device)
        for index in placement.layers
    ]
    return Transformer(
        ops=ops,
        stream_count=config.streams,
        rotary=Rotary(config, device),
        embedding=embedding,
        layers=list(zip(layers, states, strict=True)),
        head=head,
    )
