"""Holds the released import path of `StepLimits`."""
