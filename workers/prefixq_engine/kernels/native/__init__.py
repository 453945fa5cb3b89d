"""The CPU's kernels, in C: weights stay quantised, and keys and values have 16 bits."""
