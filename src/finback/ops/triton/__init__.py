"""Fused GPU kernels, in one source for CUDA and ROCm. `ops.reference` holds their twins.

In a step of at most `BATCH_INVARIANT_TOKENS` rows, a row's bits do not depend on the other rows or on their
number: such steps take every sum in the same order, and nothing adds floats atomically.
"""
