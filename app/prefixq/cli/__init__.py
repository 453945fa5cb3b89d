"""A file per command. The only part of the service that imports the worker and the engine."""
