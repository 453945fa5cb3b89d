"""Prefixes persisted beyond the process: their keys, their format, and their way to and from a store."""
