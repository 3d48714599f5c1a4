"""Leaves some of a test's cases to `make test-long`."""

import pytest


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def seeds(count, *, quick):
    """Runs a test with `count` seeds, of which `make test` takes the first `quick`."""
    return pytest.mark.parametrize("seed", [*range(quick), *map(long, range(quick, count))])
