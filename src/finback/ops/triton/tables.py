"""Small constant lookup tables that each thread indexes for itself, such as the I-quants' grids.

On NVIDIA a program copies its table to shared memory with inline PTX, since Triton cannot express
that. Unlike `tl.load`, a lookup there leaves its result in the thread that holds the index.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _declaration(words):
    # Whole kilobytes, or Triton's own shared memory after it would lose its alignment.
    return f"{{.shared .align 1024 .b32 table[{words}]; mov.u32 $0, table;}}"


@triton.jit
def fetch_table(first, WORDS: tl.constexpr, PTX: tl.constexpr):
    """Starts to copy a table of WORDS u32 (possibly 0), and returns its address for `await_table`.

    The address is a u32 in shared memory with PTX, and otherwise an i64 in global memory.
    """
    if PTX and WORDS > 0:
        address = tl.inline_asm_elementwise(_declaration(WORDS), "=r", [], tl.uint32, False, 1)
        word = 4 * tl.arange(0, WORDS // 4)
        ends = (address + 4 * word.to(tl.uint32), (first + word).to(tl.int64))
        code: tl.constexpr = "cp.async.ca.shared.global [$1], [$2], 16; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,r,l", ends, tl.uint32, False, 1)
        return address
    else:
        return first.to(tl.int64)


@triton.jit
def await_table(table):
    """Waits for the copy that `fetch_table` started, and returns the address for `look_up`."""
    if table.dtype == tl.uint32:
        code: tl.constexpr = "cp.async.wait_all; bar.sync 0; mov.u32 $0, $1;"
        return tl.inline_asm_elementwise(code, "=r,r", [table], tl.uint32, False, 1)
    else:
        return table


@triton.jit
def look_up(table, indices, byte: tl.constexpr):
    """Returns the table's u32 at the index in byte `byte` of each word of `indices`."""
    if table.dtype == tl.uint32:
        code: tl.constexpr = "{.reg .b32 a; dp4a.u32.u32 a, $1, $2, $3; ld.shared.u32 $0, [a];}"
        operands = (indices, tl.full(indices.shape, 4 << 8 * byte, tl.uint32), table)
        return tl.inline_asm_elementwise(code, "=r,r,r,r", operands, tl.uint32, True, 1)
    else:
        address = table + 4 * ((indices >> 8 * byte) & 255)
        return tl.load(address.to(tl.pointer_type(tl.uint32)))
