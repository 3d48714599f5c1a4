"""Repairs to Triton's interpreter, which runs the kernels when there is no GPU."""

from dataclasses import replace
from operator import index

import numpy as np
import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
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
    if triton.knobs.runtime.interpret:  # the compiler uses the same classes
        _remember_types(monkeypatch)


def _remember_types(monkeypatch):
    """The interpreter spends most of its time on building the same few types and constants."""
    numpy_type, init_block = interpreter._get_np_dtype, tl.block_type.__init__
    init_tensor, constant = tl.tensor.__init__, TritonSemantic.scalar_constant
    broadcast = TritonSemantic.broadcast_impl_value
    numpy_types, blocks, tensors, shapes, constants = {}, {}, {}, {}, {}

    def remembered_numpy_type(dtype):
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = numpy_type(dtype)
        return numpy_types[dtype.name]

    def init_remembered_block(self, element_ty, shape):
        key = (element_ty.name, type(shape), *shape)
        if key not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key], element_ty=element_ty)

    def init_remembered_tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, None, type)
            self.shape = shapes.setdefault(tuple(map(index, self.shape)), self.shape)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def remembered_constant(self, value, dtype):
        if type(value) is not int or dtype is None:
            return constant(self, value, dtype)
        if (value, dtype.name) not in constants:
            constants[value, dtype.name] = constant(self, value, dtype)
        return constants[value, dtype.name]

    def broadcast_unless_alike(self, lhs, rhs):
        return (lhs, rhs) if lhs.shape is rhs.shape else broadcast(self, lhs, rhs)

    monkeypatch.setattr(interpreter, "_get_np_dtype", remembered_numpy_type)
    monkeypatch.setattr(tl.block_type, "__init__", init_remembered_block)
    monkeypatch.setattr(tl.tensor, "__init__", init_remembered_tensor)
    monkeypatch.setattr(TritonSemantic, "scalar_constant", remembered_constant)
    monkeypatch.setattr(TritonSemantic, "broadcast_impl_value", broadcast_unless_alike)
