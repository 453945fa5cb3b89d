"""The CPU's default backend: C kernels on quantised weights, whose results are repeatable bit for bit."""
