"""Recognises a drafter's layout, and checks the drafter against its main model.

Nothing in a header tells apart checkpoints of the same shapes. A drafter of another one passes,
and its drafts are rarely accepted.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from finback.core.config import V4, V41, Architecture, Config
from finback.core.errors import ModelFileError
from finback.weights.checkpoint import Checkpoint, model_location
from finback.weights.containers import Layout, open_layout
from finback.weights.drafters.names import (
    DFLASH_ARCHITECTURE,
    DSPARK_ARCHITECTURE,
    MTP_ARCHITECTURE,
    V41_DSPARK_ARCHITECTURE,
    antirez_name,
    as_in_v4,
    llama_cpp_name,
)
from finback.weights.drafters.schema import Design, DrafterWeights, drafter_tensors, with_blocks
from finback.weights.faults import naming
from finback.weights.formats import TILE_COLUMNS
from finback.weights.gguf.header import Value
from finback.weights.gguf.keys import Keys
from finback.weights.schema import TensorSpec
from finback.weights.tensors import Bytes, Extent, TensorInfo

MAX_BLOCKS = 16
MAX_BLOCK_SIZE = 16

_LUCEBOX_ARCHITECTURE = "deepseek4-dflash-draft"
# The model that each kind of file drafts for. A key tells that of llama.cpp's DSpark.
_MAIN_MODELS: Mapping[Value, Architecture] = {
    V4: V4,
    MTP_ARCHITECTURE: V4,
    DSPARK_ARCHITECTURE: V4,
    V41: V41,
    V41_DSPARK_ARCHITECTURE: V41,
}
_TITLES = {V4: "DeepSeek V4", V41: "DeepSeek V4.1"}
# Converters for V4.1 spell the number of experts that a token uses in both of these ways.
_USED_KEYS = ("num_experts_per_tok", "expert_used_count")

Naming = Callable[[str, Design], str]


def with_drafter(main: Checkpoint, drafter: str | os.PathLike[str] | None) -> Checkpoint:
    return main if drafter is None else replace(main, drafter=open_drafter(drafter, main))


def open_drafter(drafter: str | os.PathLike[str], main: Checkpoint) -> DrafterWeights:
    """Read the headers of a sidecar file, a pulled name or a checkpoint with `mtp.*` tensors."""
    path = model_location(drafter)
    layout = open_layout(path)
    with naming(path):
        _check_architecture(layout.metadata, main)
        files = _DrafterFiles(layout, main)
        design, name_in_file = files.recognise()
        config = files.config(design, name_in_file)
        tensors = {
            spec.name: files.tensor_for(spec, name_in_file(spec.name, design))
            for spec in drafter_tensors(config, design)
        }
    checkpoint = Checkpoint(
        path=path,
        name=layout.name,
        config=config,
        vocabulary=main.vocabulary,
        tensors=tensors,
        files=layout.files,
    )
    return DrafterWeights(design, checkpoint)


def _check_architecture(metadata: Mapping[str, Value], main: Checkpoint) -> None:
    found = Keys(metadata, "general.")["architecture"]
    if found == _LUCEBOX_ARCHITECTURE:
        raise ModelFileError(
            "this is Lucebox's private drafter, which only Lucebox reads. "
            "To get one that finback reads: finback pull dspark"
        )
    made_for, wanted = _MAIN_MODELS.get(found), _TITLES[main.config.architecture]
    if found == DFLASH_ARCHITECTURE:
        made_for = V41 if metadata.get("dflash.hyper_connection.single_pass") else V4
    if made_for is None:
        raise ModelFileError(f"the architecture is {found!r:.80}, not a drafter for {wanted}")
    if made_for != main.config.architecture:
        raise ModelFileError(
            f"this drafter does not fit {main.name}: it is for {_TITLES[made_for]}, and the model "
            f"is a {wanted}"
        )


class _DrafterFiles:
    """A drafter's keys and tensors, as its files have them."""

    def __init__(self, layout: Layout, main: Checkpoint) -> None:
        self._metadata = layout.metadata
        self._tensors = {as_in_v4(name): tensor for name, tensor in layout.tensors().items()}
        self._absent = {as_in_v4(name): path for name, path in layout.absent.items()}
        self._main = main
        self._architecture = layout.metadata["general.architecture"]
        self._v41 = main.config.architecture == V41
        dflash = self._architecture == DFLASH_ARCHITECTURE
        prefix = DFLASH_ARCHITECTURE if dflash else main.config.architecture
        self._keys = Keys(layout.metadata, f"{prefix}.")

    def recognise(self) -> tuple[Design, Naming]:
        """Return the drafter's design, and the function that gives its tensors' stored names.

        DeepSeek's checkpoints come with antirez's names and keys.
        """
        names, first = [*self._tensors, *self._absent], self._main.config.layers
        mtp = Design(kind="mtp", layers=range(first, first + 1))
        if self._architecture == DFLASH_ARCHITECTURE:
            return self._llama_cpp_dspark(), llama_cpp_name
        if any(name.startswith("mtp.") for name in names) or self._architecture not in (V4, V41):
            self._check_made_for("block_count", first, "layers")
            dspark = self._architecture == DSPARK_ARCHITECTURE or "mtp.0.main_proj.weight" in names
            design = self._antirez_dspark(names) if dspark or self._v41 else mtp
            return design, antirez_name
        has_mtp = not self._v41 and any(".nextn." in name for name in names)
        if "blk.0.attn_norm.weight" in names or not has_mtp:
            raise ModelFileError("this is a main model, with no drafter in it that finback reads")
        if (layers := self._keys.integer("block_count") - 1) != first:
            raise self._misfit(f"it follows {layers} layers, and the model has {first}")
        return mtp, llama_cpp_name

    def config(self, design: Design, name_in_file: Naming) -> Config:
        """Return the main model's config with the drafter's blocks and experts.

        The experts are the drafter's own, since a pruned model may keep a whole drafter.
        """
        main = self._main.config
        self._check_made_for("embedding_length", main.hidden_size, "values in a hidden state")
        self._check_made_for("vocab_size", main.vocab, "tokens")
        self._check_made_for("attention.sliding_window", main.window, "tokens in a window")
        tokens = self._metadata.get("tokenizer.ggml.tokens")
        if isinstance(tokens, tuple) and len(tokens) != main.vocab:
            raise self._misfit(f"it is for {len(tokens)} tokens, and the model has {main.vocab}")
        gates = name_in_file(f"blk.{design.layers[0]}.ffn_gate_exps.weight", design)
        shape = self._find(gates).shape  # a wrong one is refused later, by `tensor_for`
        experts = shape[0]
        expert_size = shape[1] if len(shape) > 1 else 0
        used = self._experts_used()
        if experts < used:
            raise ModelFileError(f"it has {experts} experts, and each token needs {used}")
        own = replace(main, experts=experts, experts_used=used, expert_size=expert_size)
        return with_blocks(own, design)

    def tensor_for(self, spec: TensorSpec, name: str) -> TensorInfo:
        """Check the stored tensor `name` against `spec`, and return it under the spec's name."""
        tensor = self._find(name)
        joined = name.endswith(".eh_proj.weight")
        shape = (spec.shape[0], 2 * spec.shape[1]) if joined else spec.shape
        if tensor.shape != shape:
            raise self._misfit(
                f"tensor {name} has the shape {list(tensor.shape)}, "
                f"and the model calls for {list(shape)}"
            )
        spec.check_format(name, tensor.format)
        if joined:
            tensor = _half_of_inputs(tensor, second=spec.name == "h_proj.weight")
        return replace(tensor, name=spec.name)

    def _experts_used(self) -> int:
        if self._v41 and self._architecture != DFLASH_ARCHITECTURE:  # fewer than the main model
            keys = Keys(self._metadata, "dspark.")
            return keys.integer(next((key for key in _USED_KEYS if key in keys), _USED_KEYS[0]))
        if self._v41 or "expert_used_count" in self._keys:
            return self._keys.integer("expert_used_count")
        return self._main.config.experts_used

    def _antirez_dspark(self, names: list[str]) -> Design:
        keys = Keys(self._metadata, "dspark.")
        if "stage_count" in keys:
            blocks = keys.integer("stage_count", most=MAX_BLOCKS)
        else:  # DeepSeek's configuration says 1, however many there are
            blocks = len({name.split(".")[1] for name in names if name.startswith("mtp.")}) or 1
        return self._dspark(
            blocks,
            block_size=keys.integer("block_size", most=MAX_BLOCK_SIZE),
            noise_token=keys.integer("noise_token_id", least=0),
            taps=keys.array("target_layer_ids", int),
            markov_rank=keys.integer("markov_rank"),
        )

    def _llama_cpp_dspark(self) -> Design:
        # llama.cpp names the layer that each tapped hidden state goes into, and so does V4.1.
        before = 0 if self._v41 else 1
        return self._dspark(
            self._keys.integer("block_count", most=MAX_BLOCKS),
            block_size=self._keys.integer("block_size", most=MAX_BLOCK_SIZE),
            noise_token=Keys(self._metadata, "tokenizer.ggml.").integer("mask_token_id", least=0),
            taps=tuple(layer - before for layer in self._keys.array("target_layers", int)),
            markov_rank=self._find("markov_w1.weight").shape[-1],
        )

    def _dspark(
        self,
        blocks: int,
        *,
        block_size: int,
        noise_token: int,
        taps: tuple[int, ...],
        markov_rank: int,
    ) -> Design:
        main = self._main.config
        if not taps or list(taps) != sorted(set(taps)):
            raise ModelFileError(f"it taps layers {list(taps)!r:.80}, which must ascend")
        if taps[0] < 0 or taps[-1] >= main.layers:
            raise self._misfit(
                f"it taps layers {list(taps)!r:.80}, and the model has 0 to {main.layers - 1}"
            )
        if markov_rank % TILE_COLUMNS:
            raise ModelFileError(
                f"its Markov rank is {markov_rank}, not a multiple of {TILE_COLUMNS}"
            )
        if noise_token >= main.vocab:
            raise self._misfit(
                f"its noise token is {noise_token}, and the model has {main.vocab} tokens"
            )
        return Design(
            kind="dspark",
            layers=range(main.layers, main.layers + blocks),
            block_size=block_size,
            noise_token=noise_token,
            taps=taps,
            markov_rank=markov_rank,
        )

    def _find(self, name: str) -> TensorInfo:
        if name in self._absent:
            raise ModelFileError(
                f"tensor {name} is in {self._absent[name].name}, which does not exist. "
                "Resume the download"
            )
        if name not in self._tensors:
            raise ModelFileError(f"tensor {name} is missing")
        return self._tensors[name]

    def _check_made_for(self, key: str, value: int, what: str) -> None:
        if key in self._keys and (found := self._keys[key]) != value:
            raise self._misfit(f"it is for {found!r:.40} {what}, and the model has {value}")

    def _misfit(self, cause: str) -> ModelFileError:
        return ModelFileError(f"this drafter does not fit {self._main.name}: {cause}")


@dataclass(frozen=True, slots=True)
class _HalfRows:
    """A `Conversion` that takes the first or the second half of each row of a matrix."""

    rows: Extent
    unit_bytes: int  # of half a row
    half: int

    def inputs(self, units: range) -> list[Extent]:
        return [self.rows.units(units, 2 * self.unit_bytes)]

    def convert(self, units: range, inputs: list[Bytes], out: Bytes) -> None:
        out[:] = inputs[0].reshape(len(units), 2, -1)[:, self.half]


def _half_of_inputs(matrix: TensorInfo, *, second: bool) -> TensorInfo:
    """Return one of MTP's two projections from the matrix in which llama.cpp joins them."""
    (outputs, inputs), fmt = matrix.shape, matrix.format
    if matrix.extent is None or inputs % (2 * fmt.block_values):
        raise ModelFileError(f"tensor {matrix.name} is of a type that finback cannot cut in two")
    source = _HalfRows(matrix.extent, fmt.nbytes((inputs // 2,)), int(second))
    return replace(matrix, shape=(outputs, inputs // 2), sources=(source,))
