"""The service on one machine: the dispatcher in threads, and the worker in a child process."""
