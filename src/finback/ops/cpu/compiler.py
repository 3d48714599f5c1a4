"""Compiles a kernel's Python function to machine code, and caches the code on disk."""

import hashlib
import logging
import os
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from finback.ops import doorbell, kv_format
from finback.ops.cpu.arguments import Passing
from finback.ops.cpu.target import Target
from finback.ops.cpu.writer import Writer
from finback.weights import direct, formats

log = logging.getLogger(__name__)

Source = Callable[..., None]
"""A kernel's function: it takes a writer, an item's number, operands, then keyword constants."""

_DIGEST_BYTES = 32
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def _hash_sources() -> str:
    helpers = [Path(str(module.__file__)) for module in (doorbell, kv_format, direct, formats)]
    paths = [*sorted(Path(__file__).parent.glob("*.py")), *helpers]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


_SOURCES = _hash_sources()  # at import, so that it describes the code that is running


def passings(source: Source) -> list[Passing]:
    """How each of a kernel's operands is passed, from its parameters' annotations."""
    hints = source.__annotations__.values()
    return [hint.__metadata__[0] for hint in hints if hasattr(hint, "__metadata__")]


def llvm_ir(source: Source, constants: Mapping[str, Any], target: Target) -> str:
    """A kernel's LLVM IR as the code generator gets it, for debugging."""
    with _optimised(source, constants, target, target.machine()) as module:
        return str(module)


def assembly(source: Source, constants: Mapping[str, Any], target: Target) -> str:
    """A kernel's assembly for any target, which need not be this machine."""
    machine = target.machine()
    with _optimised(source, constants, target, machine) as module:
        return str(machine.emit_assembly(module))


@contextmanager
def _optimised(
    source: Source, constants: Mapping[str, Any], target: Target, machine: Any
) -> Iterator[Any]:
    """Traces a kernel, and yields its verified and optimised LLVM module.

    A module must be freed before its context, an order that the garbage collector does not keep.
    """
    k, operands = Writer(target), []
    word = 2  # The first two words count the items.
    for passing in passings(source):
        operands.append(passing.receive(k, *(k.words[word + n] for n in range(passing.words))))
        word += passing.words
    with k.each_item() as item:
        source(k, item, *operands, **constants)
    k.module.data_layout = str(machine.target_data)
    # Kernels are written as vectors already. More passes only take longer and reorder their loads.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    with binding.create_context() as own, binding.parse_assembly(str(k.module), own) as module:
        module.verify()
        passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
        yield module


class Compiler:
    """The JIT compiler for one target, and its disk cache. It owns the code that it has loaded."""

    def __init__(self, target: Target, folder: Path) -> None:
        self.target = target
        self._folder = folder
        self._engines: list[Any] = []
        self._can_save = True

    def is_cached(self, source: Source, constants: Mapping[str, Any]) -> bool:
        return _read(self._path(source, constants)) is not None

    def load(self, source: Source, constants: Mapping[str, Any], entry: str) -> int:
        """The address of a kernel's function, which lasts as long as this compiler."""
        path, machine = self._path(source, constants), self.target.machine()
        code = _read(path)
        if code is None:
            with _optimised(source, constants, self.target, machine) as module:
                code = machine.emit_object(module)
            self._save(path, code)
        empty = binding.parse_assembly("")  # in the global context, which outlasts every engine
        # llvmlite's own memory manager keeps code and constants close, as their addressing needs.
        engine = binding.create_mcjit_compiler(empty, machine, use_lmm=True)
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        self._engines.append(engine)
        return int(engine.get_function_address(entry))

    def _path(self, source: Source, constants: Mapping[str, Any]) -> Path:
        kernel = (source.__module__, source.__qualname__, sorted(constants.items()))
        identity = (_SOURCES, llvmlite.__version__, self.target, kernel)
        digest = hashlib.sha256(repr(identity).encode()).hexdigest()
        return self._folder / f"{source.__name__}-{digest[:32]}"

    def _save(self, path: Path, code: bytes) -> None:
        if not self._can_save:
            return
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                file.write(_seal(path, code) + code)
            Path(file.name).replace(path)  # other processes see all of it or none
        except OSError as error:
            self._can_save = False
            log.warning(
                "Cannot keep compiled kernels in %s (%s), so every start compiles them again.",
                self._folder,
                error.strerror,
            )


def _read(path: Path) -> bytes | None:
    """Reads cached code; None if it is absent or damaged, or another user could have written it."""
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid not in (0, os.geteuid()) or status.st_mode & _OTHERS_WRITE:
                return None
            content = file.read()
    except OSError:
        return None
    digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if _seal(path, code) == digest else None


def _seal(path: Path, code: bytes) -> bytes:
    """The checksum of a cached kernel. It covers the name, so no file can pass for another's."""
    return hashlib.sha256(path.name.encode() + code).digest()
