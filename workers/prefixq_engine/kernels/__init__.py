"""Tuned operations, each beside the plain torch twin that defines its answer."""
