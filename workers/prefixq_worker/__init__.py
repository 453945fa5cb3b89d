"""The task bodies (prepare, drain, finalize, sweep), and the embedded mode that runs them."""
