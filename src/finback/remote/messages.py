"""All that nodes say to each other, as JSON that is validated on arrival. Nothing is unpickled."""

from dataclasses import asdict
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from finback.core.batch import Span
from finback.core.errors import LinkError
from finback.core.placement import Capacity, ExpertReport, LayerRange, Placement, StagePlacement
from finback.core.sampling import Token
from finback.hardware.devices import Hardware
from finback.planner.options import Options
from finback.weights.drafters.opening import MAX_BLOCKS

PROTOCOL = 5
"""Raise it with any change to a message, to a dataclass within one, or to what a step computes."""


class _Model(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        arbitrary_types_allowed=True,  # the arrays of a span's restore, which JSON never carries
        ser_json_bytes="base64",
        val_json_bytes="base64",
        ser_json_inf_nan="constants",
    )


class Assignment(_Model):
    kind: Literal["assignment"] = "assignment"
    layer_range: LayerRange
    capacity: Capacity
    roundings: bool
    activation_bits: Literal[16, 32]
    # For the worker with the head: the identity of the drafter that it must run, and its blocks.
    drafter: str | None = None
    drafter_blocks: Annotated[int, Field(ge=0, le=MAX_BLOCKS)] = 0


class Hello(_Model):
    kind: Literal["hello"] = "hello"
    host: Annotated[str, Field(max_length=255)]
    session: int  # the operating system's; a spawned worker's is the id of the process spawned
    weights: dict[str, str]  # the identity of each part that it has
    hardware: Hardware  # as it was before anything was loaded
    options: Options
    layer_range: LayerRange | None
    loaded: Assignment | None


class Verdict(_Model):
    kind: Literal["verdict"] = "verdict"
    decision: Literal["admitted", "wait", "refused"]
    reason: str = ""


class Rendezvous(_Model):
    """An entry of the store through which Gloo's two ends find each other."""

    kind: Literal["rendezvous"] = "rendezvous"
    key: str
    value: bytes


class Proof(_Model):
    """Shows that the far end of a Gloo link is the node that was admitted."""

    kind: Literal["proof"] = "proof"
    signature: bytes


class Loading(_Model):
    """Sent only when loading has advanced."""

    kind: Literal["loading"] = "loading"
    task: str
    done: int
    total: int


class Ready(_Model):
    kind: Literal["ready"] = "ready"
    stages: list[tuple[int, int, dict[str, bool | int | str]]]  # JSON has no ranges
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
    """A worker's last words."""

    kind: Literal["failed"] = "failed"
    reason: str


class Usage(_Model):
    kind: Literal["usage"] = "usage"
    peak_bytes: int = 0
    experts: ExpertReport = ExpertReport()


class StepRequest(_Model):
    """Its payload is the streams. A span without pages has those that its slot had last."""

    kind: Literal["step"] = "step"
    spans: list[Span]


class RestorePiece(_Model):
    """Goes ahead of its step, and gets a reply with no results. Without pages, the snapshot."""

    kind: Literal["restore"] = "restore"
    slot: int
    position: int
    pages: list[int]


class SavedPiece(_Model):
    """Goes ahead of its step's reply. Both ends know from the step what each one holds."""

    kind: Literal["saved"] = "saved"


class StepReply(_Model):
    """Its payload is the streams, or after the head the logits of the spans that want them."""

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
