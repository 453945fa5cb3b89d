"""The released import path of `StepLimits`."""

from prefixq_engine.settings import StepLimits

__all__ = ["StepLimits"]
