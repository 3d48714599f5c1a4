"""Conversions from the ways that files store values to the formats that kernels read."""
