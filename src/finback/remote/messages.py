"""All that nodes say to each other, as JSON that is validated on arrival. Nothing is unpickled."""

from dataclasses import asdict
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
)

from finback.core.batch import LogitsEdit
from finback.core.errors import LinkError, OptionError
from finback.core.placement import Capacity, ExpertReport, LayerRange, Placement, StagePlacement
from finback.core.sampling import Token
from finback.hardware.devices import Hardware
from finback.planner.options import REPORTED_BY_WORKERS, Options
from finback.weights.drafters.opening import MAX_BLOCKS

PROTOCOL = 17
"""The protocol's version. Raise it when a message, a type in one, or a step's result changes."""


class _Model(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        ser_json_bytes="base64",
        val_json_bytes="base64",
        ser_json_inf_nan="constants",
    )


class Assignment(_Model):
    """The layers and sizes that the coordinator tells a worker to load."""

    kind: Literal["assignment"] = "assignment"
    layer_range: LayerRange
    capacity: Capacity
    roundings: bool
    activation_bits: Literal[16, 32]
    # For the worker with the head: the identity of the drafter that it must run, and its blocks.
    drafter: str | None = None
    drafter_blocks: Annotated[int, Field(ge=0, le=MAX_BLOCKS)] = 0


def _write_options(options: Options) -> dict[str, object]:
    return {name: getattr(options, name) for name in REPORTED_BY_WORKERS}


def _read_options(value: object) -> Options:
    if isinstance(value, Options):
        return value
    if not isinstance(value, dict) or set(value) != set(REPORTED_BY_WORKERS):
        raise ValueError("these are not the options of a worker")
    try:
        return Options(**value)
    except OptionError as error:
        raise ValueError(str(error)) from None


_NodeOptions = Annotated[Options, PlainValidator(_read_options), PlainSerializer(_write_options)]
"""Options of which only the node-scoped ones are sent. The others arrive as their defaults."""


class Hello(_Model):
    """A worker's request to join, with all that the coordinator needs to plan for it."""

    kind: Literal["hello"] = "hello"
    host: Annotated[str, Field(max_length=255)]
    sid: int  # the OS session id, which for a spawned worker is the spawned process's id
    instance: str  # random, and the same each time that one process joins
    weights: dict[str, str]  # the identity of each part of the model that its files hold
    drafter: str | None  # the identity of its drafter
    hardware: Hardware  # as it was before anything was loaded
    options: _NodeOptions
    layer_range: LayerRange | None  # None leaves the choice to the coordinator
    loaded: Assignment | None  # what it still holds from an earlier coordinator


class Verdict(_Model):
    """The coordinator's answer to a `Hello`. A worker that is told to wait dials again."""

    kind: Literal["verdict"] = "verdict"
    decision: Literal["admitted", "wait", "refused"]
    reason: str = ""


class Rendezvous(_Model):
    """An entry of the store through which Gloo's two ends find each other."""

    kind: Literal["rendezvous"] = "rendezvous"
    key: str
    value: bytes


class Proof(_Model):
    """A signature that shows that the far end of a Gloo link is the node that was admitted."""

    kind: Literal["proof"] = "proof"
    signature: bytes


class Loading(_Model):
    """A worker's progress in loading. It is sent only when loading has advanced."""

    kind: Literal["loading"] = "loading"
    task: str
    done: int
    total: int


class Ready(_Model):
    """A worker's report that it has loaded, with the placement that it chose."""

    kind: Literal["ready"] = "ready"
    stages: list[tuple[int, int, dict[str, bool | int | str | tuple[str, ...]]]]  # no ranges
    reason: str

    @classmethod
    def of(cls, placement: Placement) -> Self:
        stages = [asdict(stage) for stage in placement.stages]
        ranges = [stage.pop("layers") for stage in stages]
        return cls(
            stages=[(r.start, r.stop, stage) for r, stage in zip(ranges, stages, strict=True)],
            reason=placement.reason,
        )

    def placement(self, capacity: Capacity) -> Placement:
        stages = (StagePlacement(layers=range(a, b), **rest) for a, b, rest in self.stages)  # type: ignore[arg-type]
        return Placement(stages=tuple(stages), capacity=capacity, reason=self.reason)


class Failed(_Model):
    """The error that a worker reports just before it exits."""

    kind: Literal["failed"] = "failed"
    reason: str


class Usage(_Model):
    """A worker's periodic report of its peak memory and its expert offload."""

    kind: Literal["usage"] = "usage"
    peak_bytes: int = 0  # of its fullest device
    stage_peaks: tuple[int, ...] = ()  # the same for each of its stages
    experts: ExpertReport = ExpertReport()


class _InOrder(_Model):
    """A message about a step. Background steps and the others are each answered in their order."""

    background: bool = False


class StepRequest(_InOrder):
    """A step's spans, in the payload's binary form. It goes ahead of its `StepInput`."""

    kind: Literal["step"] = "step"


class StepInput(_Model):
    """All that the last `StepRequest` could not know yet. Its payload is the hidden states."""

    kind: Literal["input"] = "input"
    # By slot: for a worker with the head the edits, and for any other the head's outcomes.
    edits: dict[int, LogitsEdit] = {}
    outcomes: dict[int, list[int]] = {}


class RestorePiece(_InOrder):
    """Part of a saved KV cache to put back: the listed pages, or with none the snapshot.

    It is sent before its step, and gets a reply with no results.
    """

    kind: Literal["restore"] = "restore"
    slot: int
    position: int
    pages: list[int]


class SavedPiece(_InOrder):
    """Part of the KV cache that a step saved, sent before the step's reply.

    It describes nothing, since both ends know from the step what each piece holds.
    """

    kind: Literal["saved"] = "saved"


class StepReply(_InOrder):
    """A worker's results for a step.

    Its payload is the hidden states, or after the head the logits of the spans that want them.
    """

    kind: Literal["reply"] = "reply"
    results: list[tuple[tuple[Token, ...], bool, tuple[Token, ...]]]  # tokens, finite, scores
    proposals: dict[int, tuple[int, ...]] = {}  # by the index of the span


Message = (
    Assignment
    | Hello
    | Verdict
    | Rendezvous
    | Proof
    | Loading
    | Ready
    | Failed
    | Usage
    | StepRequest
    | StepInput
    | RestorePiece
    | SavedPiece
    | StepReply
)
_ANY_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])


def encode(message: Message) -> bytes:
    # A caller's temperature or bias may be any kind of number, such as numpy's.
    return message.model_dump_json(fallback=float, warnings=False).encode()


def decode(text: bytes) -> Message:
    try:
        return _ANY_MESSAGE.validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise LinkError(f"it sent an invalid message ({where}: {first['msg']:.200})") from None
