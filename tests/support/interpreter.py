"""Repairs to Triton's interpreter, which runs the kernels when there is no GPU."""

from dataclasses import replace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def repair(monkeypatch):
    builder = interpreter.interpreter_builder
    patch_tensor, splat = interpreter._patch_lang_tensor, builder.create_splat
    call = interpreter.InterpretedFunction.__call__

    def patch_tensor_for_new_numpy(tensor, scope):
        """Triton 3.6's scalars are arrays of one value, which NumPy 2.4's `int` refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def call_without_patching_again(self, *args, **kwargs):
        """The interpreter patches the language for every nested call, which takes most time."""
        if self.fn.__globals__.get("tl") is tl:
            return self.rewrite()(*args, **kwargs)
        return call(self, *args, **kwargs)

    def fused_multiply_add(x, y, z):
        """Triton 3.6 rounds the product first. In f64, that of two f32 is exact."""
        exact = x.data.astype(np.float64) * y.data + z.data
        return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)

    def splat_keeping_booleans(block_type, scalar):
        """A comparison gets its operands' type, and Triton 3.9 takes no integers for a mask."""
        if scalar.data.dtype == np.bool_:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(block_type, scalar)

    # The interpreter would compute overflow checks, and then not assert them.
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(builder, "create_fma", fused_multiply_add)
    monkeypatch.setattr(builder, "create_splat", splat_keeping_booleans)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor_for_new_numpy)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_without_patching_again)
