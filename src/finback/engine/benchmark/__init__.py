"""The measurements of `finback bench`, which are all taken from ordinary requests."""

from finback.engine.benchmark.rates import check_fits, measure, process_age

__all__ = ["check_fits", "measure", "process_age"]
