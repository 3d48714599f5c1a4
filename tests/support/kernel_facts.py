"""What a compiled kernel takes of its GPU, and which of the compilers' known faults it shows."""

import json
import re
from typing import NamedTuple

from support import sass


class Facts(NamedTuple):
    name: str
    constants: str  # which tell the variants apart in a failure's message
    jobs: int | None  # in a block of a product with weights
    shared: int  # bytes of shared memory, without the tables
    tables: int  # bytes of shared memory that our inline assembly declares
    tensor_memory: int  # columns
    spills: int  # vector registers, on AMD
    emulates_mma: bool  # a `tl.dot` runs without the matrix cores, on all of its padding too
    overdeep: bool
    racy: bool

    @classmethod
    def of(cls, kernel):
        ptx, amdgcn, names = (
            kernel.asm.get("ptx", ""),
            kernel.asm.get("amdgcn"),
            kernel.src.fn.arg_names,
        )
        constants = {
            names[path[0]]: value
            for path, value in kernel.src.constants.items()
            if type(value) is int
        }
        return cls(
            name=kernel.name,
            constants=str(constants),
            jobs=constants.get("JOBS"),
            shared=kernel.metadata.shared,
            tables=4 * sum(map(int, re.findall(r"\.b32 table\[(\d+)\]", ptx))),
            tensor_memory=getattr(kernel.metadata, "tmem_size", None) or 0,
            spills=int(re.search(r"\.vgpr_spill_count: +(\d+)", amdgcn)[1]) if amdgcn else 0,
            emulates_mma="dot_op<{opIdx = 0, parent = #blocked" in kernel.asm["ttgir"],
            overdeep=bool(ptx) and _has_overdeep_operand(kernel),
            racy="wgmma" in ptx and sass.overwrites_operand(kernel),
        )


def _has_overdeep_operand(kernel):
    """Whether 4 * kWidth exceeds a `tl.dot`'s K, which Triton 3.6 miscomputes on NVIDIA."""
    operands = r"x(\d+)xf16, #ttg.dot_op<\{opIdx = 0, parent = #mma\d*, kWidth = (\d+)"
    found = re.findall(operands, kernel.asm["ttgir"])
    return any(4 * int(k_width) > int(inner) for inner, k_width in found)


def report(kernels):
    """Prints a line for each kernel, which `parse` reads in the test's process."""
    for kernel in kernels:
        print(json.dumps(Facts.of(kernel)))


def parse(output):
    return [Facts(*json.loads(line)) for line in output.splitlines()]
