"""The table of loading options, from which the flags, `load` and a worker's `Hello` derive.

Each option is one field of `Options`, annotated with its `Option`. To add one, add the field here,
the keyword to `finback.load` and the line to docs/usage.md. Tests hold the three equal.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from finback.core.errors import OptionError
from finback.core.placement import BackendName, ColdExperts
from finback.core.user_input import (
    Address,
    PathName,
    absolute_path,
    check_address,
    path_name,
    positive,
)
from finback.planner import option_parsers as parsers

DEFAULT_ADDRESS: Address = ("127.0.0.1", 8100)
DEFAULT_DISK_SPACE_MB = 32768  # of a prefix cache on disk
DEFAULT_GRACE_SECONDS = 120.0
DEFAULT_SECRET_FILE = "~/.config/finback/secret"
TENSOR_PARALLEL_SIZES = (1, 2, 4, 8)

Gibibytes = float | str | None
"""A size in GiB. None and "auto" leave it to the planner."""

Scope = Literal["node", "coordinator"]
"""Who sets an option: each node for itself, or the process that runs the engine for all nodes."""


@dataclass(frozen=True, kw_only=True)
class Option:
    """One entry of the table. Its name, type and default are those of the field it annotates."""

    scope: Scope
    group: str  # the heading in `--help`
    help: str
    default_help: str = ""  # the default, in words

    # `parse(flag, value)` checks a value from any source, and raises `OptionError`.
    parse: Callable[[str, Any], object] | None = None
    parsed_as: str | None = None  # the attribute of `Options` that keeps what `parse` returns

    # The rest describes the flag. One without a metavar or choices is a switch.
    has_flag: bool = True
    aliases: tuple[str, ...] = ()
    metavar: str | tuple[str, ...] | None = None  # a tuple for a flag that takes several values
    from_text: Callable[[str], object] = str
    choices: tuple[object, ...] | None = None
    repeatable: bool = False

    @property
    def is_switch(self) -> bool:
        return self.metavar is None and self.choices is None

    @property
    def is_path(self) -> bool:
        return self.from_text is path_name


@dataclass(frozen=True, kw_only=True)
class Options:
    """All that a user may decide about loading a model, checked and parsed on construction.

    The options keep their values as given, where None leaves the choice to finback and a list may
    be one string with commas. The last fields hold the parsed forms.
    """

    ctx: Annotated[
        int | None,
        Option(
            scope="coordinator",
            group="placement",
            help="longest sequence, prompt and answer together",
            default_help="131072, or less if that is all that fits",
            parse=parsers.count("ctx", minimum=2),  # a prompt and an answer
            aliases=("--max-ctx",),
            metavar="N",
            from_text=positive,
        ),
    ] = None
    chunk: Annotated[
        int | None,
        Option(
            scope="coordinator",
            group="placement",
            help="most tokens in a step, and so the size of chunked prefill",
            default_help="8192 on a GPU, 512 on the CPU",
            parse=parsers.count("chunk", minimum=1),
            aliases=("--prefill-chunk",),
            metavar="N",
            from_text=positive,
        ),
    ] = None
    max_streams: Annotated[
        int | None,
        Option(
            scope="coordinator",
            group="placement",
            help="most sequences running at once; others queue",
            default_help="32 on a GPU; 8 with cold experts or on the CPU",
            parse=parsers.count("max_streams", minimum=1),
            metavar="N",
            from_text=positive,
        ),
    ] = None
    pool_tokens: Annotated[
        int | None,
        Option(
            scope="coordinator",
            group="placement",
            help="tokens of KV cache that all sequences share",
            default_help="one context, and more where memory is spare",
            parse=parsers.count("pool_tokens", minimum=2),
            metavar="N",
            from_text=positive,
        ),
    ] = None
    devices: Annotated[
        Sequence[str] | None,
        Option(
            scope="node",
            group="placement",
            help="cuda:N, hip:N or cpu, in layer order; one may repeat",
            default_help="the best GPU if it holds the model, else all GPUs, else the CPU",
            parse=parsers.devices,
            parsed_as="named_devices",
            aliases=("--target-device", "--target-devices"),
            metavar="D,D",
        ),
    ] = None
    split: Annotated[
        Sequence[float] | str | None,
        Option(
            scope="node",
            group="placement",
            help="each device's share of the layers",
            default_help="by memory",
            parse=parsers.shares,
            parsed_as="shares",
            aliases=("--target-layer-split",),
            metavar="S,S",
        ),
    ] = None
    tensor_parallel: Annotated[
        int | None,
        Option(
            scope="node",
            group="placement",
            help="each stage spans so many consecutive devices, which share every layer",
            default_help="1, which splits only by layers",
            parse=parsers.one_of(TENSOR_PARALLEL_SIZES),
            from_text=int,
            choices=TENSOR_PARALLEL_SIZES,
        ),
    ] = None
    gpu_vram: Annotated[
        Gibibytes | Sequence[Gibibytes],
        Option(
            scope="node",
            group="placement",
            help="most memory that the process takes on each GPU",
            default_help="auto, which is what is free",
            parse=parsers.memory_limits,
            parsed_as="gpu_limits",
            metavar="GIB[,GIB]",
        ),
    ] = None
    host_ram: Annotated[
        Gibibytes,
        Option(
            scope="node",
            group="placement",
            help="most RAM that the process holds",
            default_help="auto, which is what is available, less up to 4 GiB",
            parse=parsers.memory_limit,
            parsed_as="host_limit",
            metavar="GIB",
        ),
    ] = None
    pinned_ram: Annotated[
        Gibibytes,
        Option(
            scope="node",
            group="placement",
            help="most RAM that expert offload pins for cold experts",
            default_help="auto, which is what --host-ram allows",
            parse=parsers.memory_limit,
            parsed_as="pinned_limit",
            metavar="GIB",
        ),
    ] = None
    cold_experts: Annotated[
        ColdExperts | None,
        Option(
            scope="node",
            group="placement",
            help="gpu: the CPU computes none; cpu: it also helps with float weights, "
            "which changes results slightly",
            default_help="the CPU helps wherever it has the GPU's bits",
            parse=parsers.cold_experts,
            choices=get_args(ColdExperts),
        ),
    ] = None
    expert_profile: Annotated[
        PathName | None,
        Option(
            scope="node",
            group="placement",
            help="remembers the hot experts: read at the start if it exists, written at the end",
            default_help="a file in the user's cache folder",
            parse=lambda _, name: absolute_path(name),
            parsed_as="profile_path",
            metavar="FILE",
            from_text=path_name,
        ),
    ] = None
    backend: Annotated[
        BackendName | None,
        Option(
            scope="node",
            group="placement",
            help="which kernels run; reference is plain f32 torch",
            default_help="triton on a GPU, cpu on the CPU",
            parse=parsers.backend,
            choices=get_args(BackendName),
        ),
    ] = None
    graphs: Annotated[
        bool,
        Option(
            scope="node",
            group="placement",
            help="launch every step directly, without CUDA graphs; slower, with the same bits",
        ),
    ] = True
    kernel_check: Annotated[
        bool,
        Option(
            scope="node",
            group="placement",
            help="trust a GPU's kernels and graphs without checking them",
        ),
    ] = True
    roundings: Annotated[
        bool,
        Option(
            scope="coordinator",
            group="placement",
            help="False makes the reference backend skip the model's FP8 and FP4 roundings",
            has_flag=False,
        ),
    ] = True

    draft: Annotated[
        PathName | None,
        Option(
            scope="node",
            group="speculative decoding",
            help="a DSpark or MTP drafter: a file, a pulled name, or a checkpoint that has one",
            default_help="n-gram drafts only",
            aliases=("--mtp",),
            metavar="FILE",
            from_text=path_name,
        ),
    ] = None
    speculation: Annotated[
        bool | None,
        Option(
            scope="coordinator",
            group="speculative decoding",
            help="verify no drafts, not even n-gram drafts",
        ),
    ] = None

    prefix_cache: Annotated[
        bool,
        Option(scope="coordinator", group="prefix cache", help="read every prompt from its start"),
    ] = True
    kv_ram: Annotated[
        Gibibytes,
        Option(
            scope="coordinator",
            group="prefix cache",
            help="most RAM for the prefix cache, within --host-ram",
            default_help="auto, which is half of what is spare, up to 32",
            parse=parsers.memory_limit,
            parsed_as="cache_limit",
            metavar="GIB",
        ),
    ] = None
    kv_disk_dir: Annotated[
        PathName | None,
        Option(
            scope="coordinator",
            group="prefix cache",
            help="also keep the prefix cache in this folder, across restarts",
            parse=lambda _, name: absolute_path(name),
            parsed_as="cache_folder",
            aliases=("--kv-cache-dir",),
            metavar="DIR",
            from_text=path_name,
        ),
    ] = None
    kv_disk_space_mb: Annotated[
        int | None,
        Option(
            scope="coordinator",
            group="prefix cache",
            help="most MiB that the prefix cache takes on disk",
            default_help=str(DEFAULT_DISK_SPACE_MB),
            parse=parsers.count("kv_disk_space_mb", minimum=1),
            metavar="N",
            from_text=positive,
        ),
    ] = None

    layers: Annotated[
        str | None,
        Option(  # parsing it needs the model's number of layers
            scope="node",
            group="node of a cluster",
            help="this node's layers, inclusive, such as 0:21 or 22:output",
            default_help="by speed, or the layers that a coordinator with --layers lacks",
            metavar="FIRST:LAST",
        ),
    ] = None
    secret_file: Annotated[
        PathName | None,
        Option(
            scope="node",
            group="node of a cluster",
            help="the secret that nodes share; a coordinator generates a missing one",
            default_help=f"none on loopback, and beyond it {DEFAULT_SECRET_FILE}",
            metavar="FILE",
            from_text=path_name,
        ),
    ] = None

    listen: Annotated[
        Address | None,
        Option(
            scope="coordinator",
            group="coordinator of a cluster",
            help="where workers join",
            default_help="{} {}".format(*DEFAULT_ADDRESS),
            parse=lambda flag, address: check_address(flag, address) if address else None,
            parsed_as="named_address",
            metavar=("HOST", "PORT"),
        ),
    ] = None
    workers: Annotated[
        int | None,
        Option(
            scope="coordinator",
            group="coordinator of a cluster",
            help="how many workers to wait for",
            default_help="enough to cover the layers, or 1 without --layers",
            metavar="N",
            from_text=positive,
        ),
    ] = None
    spawn_worker: Annotated[
        Sequence[PathName] | PathName,
        Option(
            scope="coordinator",
            group="coordinator of a cluster",
            help="start a worker with another environment's finback; may be repeated",
            parse=parsers.programs,
            parsed_as="worker_programs",
            aliases=("--target-shard-ipc-bin",),
            metavar="PATH",
            from_text=path_name,
            repeatable=True,
        ),
    ] = ()
    worker_grace: Annotated[
        float,
        Option(
            scope="coordinator",
            group="coordinator of a cluster",
            help="seconds that open requests wait for a lost worker's replacement",
            default_help=f"{DEFAULT_GRACE_SECONDS:g}",
            parse=parsers.seconds,
            metavar="S",
            from_text=float,
        ),
    ] = DEFAULT_GRACE_SECONDS
    replan: Annotated[
        bool,
        Option(
            scope="coordinator",
            group="coordinator of a cluster",
            help="after the grace, spread a lost worker's layers over the nodes that are left",
        ),
    ] = False
    dist_activation_bits: Annotated[
        int,
        Option(
            scope="coordinator",
            group="coordinator of a cluster",
            help="16 sends activations as bf16, which halves the traffic between nodes and "
            "changes results slightly",
            default_help="32",
            parse=parsers.activation_bits,
            from_text=int,
            choices=(32, 16),
        ),
    ] = 32

    named_devices: tuple[str, ...] = field(init=False)  # as torch spells them
    shares: tuple[Fraction, ...] = field(init=False)
    gpu_limits: tuple[int | None, ...] = field(init=False)  # bytes, for all GPUs or for each
    host_limit: int | None = field(init=False)
    pinned_limit: int | None = field(init=False)
    cache_limit: int | None = field(init=False)
    profile_path: Path | None = field(init=False)
    cache_folder: Path | None = field(init=False)
    named_address: Address | None = field(init=False)
    worker_programs: tuple[PathName, ...] = field(init=False)

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            if option.parse:
                parsed = option.parse(flag_of(name), getattr(self, name))
                if option.parsed_as:
                    object.__setattr__(self, option.parsed_as, parsed)
        self._refuse_contradictions()

    def _refuse_contradictions(self) -> None:
        if self.cache_limit is not None and not self.prefix_cache:
            raise OptionError("--kv-ram is for the prefix cache, which is turned off.")
        if self.ctx and self.pool_tokens and self.pool_tokens < self.ctx:
            raise OptionError(
                f"--pool-tokens is {self.pool_tokens:,}, and must hold one --ctx of {self.ctx:,}."
            )
        named, shares = self.named_devices, self.shares
        if len(named) % self.ranks:
            raise OptionError(
                f"--tensor-parallel {self.ranks} needs {self.ranks} of --devices for each stage, "
                f"and has {len(named)} ({', '.join(named)})."
            )
        if shares and len(shares) * self.ranks != len(named):
            each = "each" if self.ranks == 1 else f"each {self.ranks}"
            raise OptionError(
                f"--split needs one share for {each} of --devices, and has {len(shares)} for "
                f"{len(named)} ({', '.join(named) or 'none were named'})."
            )
        if self.kv_disk_space_mb is not None and self.kv_disk_dir is None:
            raise OptionError("--kv-disk-space-mb needs --kv-disk-dir.")
        if self.kv_disk_dir is not None and not self.prefix_cache:
            raise OptionError("--kv-disk-dir is for the prefix cache, which is turned off.")
        if self.draft is not None and self.speculation is False:
            raise OptionError("--draft is for speculation, which is turned off.")
        if self.replan and not self.wants_workers:
            raise OptionError("--replan is for a coordinator of workers. See --workers.")
        minimum = max(len(self.worker_programs), 1)
        if self.workers is not None and (type(self.workers) is not int or self.workers < minimum):
            raise OptionError(f"--workers must be {minimum} or more, not {self.workers!r}.")

    @property
    def ranks(self) -> int:
        """How many devices each stage spans."""
        return self.tensor_parallel or 1

    @property
    def wants_workers(self) -> bool:
        """Whether a process that runs the engine with these options coordinates a cluster."""
        return self.layers is not None or bool(self.listen or self.workers or self.worker_programs)

    @property
    def worker_count(self) -> int | None:
        """How many workers a coordinator waits for. None is as many as cover the layers."""
        return self.workers or len(self.worker_programs) or (None if self.layers else 1)

    @property
    def listen_address(self) -> Address:
        """Where a coordinator listens. If it spawns all of its workers, any free port will do."""
        if self.named_address:
            return self.named_address
        spawns_all = self.worker_count == len(self.worker_programs)
        return ("127.0.0.1", 0) if spawns_all else DEFAULT_ADDRESS


OPTIONS: Mapping[str, Option] = {
    each.name: get_args(each.type)[1] for each in fields(Options) if each.init
}
"""The table: each option by its name, in the order of `--help`."""

REPORTED_BY_WORKERS = tuple(
    name for name, option in OPTIONS.items() if option.scope == "node" and not option.is_path
)
"""The options that a worker tells its coordinator. Its paths mean nothing on another machine."""


def is_off_by_default(name: str) -> bool:
    """Whether an option's switch turns it on. Any other switch starts with `--no-`."""
    return getattr(Options, name) is False


def flag_of(name: str) -> str:
    """The main spelling of an option on the command line."""
    prefix = "--no-" if OPTIONS[name].is_switch and not is_off_by_default(name) else "--"
    return prefix + name.replace("_", "-")
