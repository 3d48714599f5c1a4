"""Moves a sequence's KV cache between a device and host memory, for the prefix cache."""
