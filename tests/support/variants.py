"""A long test runs a few of its variants in `make test`, and the others in `make test-slow`."""

import pytest

from tests.support.tiny_models import STATE_KINDS


def seeds(count, quick):
    """Parametrises a test's `seed`."""
    return pytest.mark.parametrize("seed", slow_except(range(count), range(quick)))


def kinds(quick):
    """Parametrises the fixtures `kind` and `model`, with one quick kind of state."""
    return pytest.mark.parametrize("kind", slow_except(STATE_KINDS, [quick]), indirect=True)


def slow_except(values, quick):
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]
