"""Property tests run a few seeds in `make test`, and the others in `make test-slow`."""

import pytest


def seeds(count, quick):
    """Parametrises a test's `seed`."""
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, count)]
    return pytest.mark.parametrize("seed", [*range(quick), *slow])
