"""Judges a model's output: `finback check --run` in `trial`, and `finback eval` in `scores`."""
