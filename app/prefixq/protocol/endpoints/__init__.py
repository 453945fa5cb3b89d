"""The kinds of request that a job can be. Each has one file here, and one line in `registry`."""
