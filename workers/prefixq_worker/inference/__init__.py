"""The worker that runs a model: it claims jobs, steps the engine and commits the results."""
