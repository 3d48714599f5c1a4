"""Sizes for the layers that a coordinator's files do not hold, so that it can plan for workers."""

from dataclasses import replace

from finback.weights.checkpoint import Checkpoint
from finback.weights.schema import EMBEDDING, LAYER_PREFIX, OUTPUT, engram_tables, stage_tensors
from finback.weights.tensors import Extent, TensorInfo


def with_stand_ins(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with a placeholder for each missing tensor, for planning only.

    A placeholder takes the format of the same tensor in another layer.

    That is an estimate, which is safe because a worker plans again from its own files.
    """
    config, tensors = checkpoint.config, dict(checkpoint.tensors)
    formats = {_role(name): tensor.format for name, tensor in tensors.items()}
    layers = range(config.layers)
    weights = stage_tensors(config, layers, embedding=True, head=True)
    for spec in (*weights, *engram_tables(config, layers)):
        if spec.name not in tensors:
            fmt = formats.get(_role(spec.name), spec.formats[0])
            nowhere = Extent(checkpoint.path, 0, fmt.nbytes(spec.shape))
            tensors[spec.name] = TensorInfo(spec.name, fmt, spec.shape, (nowhere,))
    return replace(checkpoint, tensors=tensors)


def _role(name: str) -> str:
    if name.startswith(LAYER_PREFIX):
        return name.split(".", 2)[-1]
    return EMBEDDING if name == OUTPUT else name
