"""Checks the engine on a GPU host that has only the engine's dependencies, and times it there."""
