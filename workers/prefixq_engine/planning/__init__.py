"""Prefix tree and scheduler: what runs next, and in which slots. Imports no torch."""
