"""Judges a model's output.

`trial.py` is `finback check --run`, `recorded.py` is `check --answers`, and `scores.py` is `eval`.
"""
