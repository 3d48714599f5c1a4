"""Fused GPU kernels, in one source for CUDA and ROCm. `ops.reference` defines what they compute.

Steps of at most `BATCH_INVARIANT_TOKENS` tokens are batch invariant: a token's bits do not depend
on the others or on their number, since every sum keeps its order and no float is added atomically.
"""
