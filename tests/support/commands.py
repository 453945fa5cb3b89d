"""The `prefixq` command, run inside the test's process, which saves a second of imports each time."""

import logging
import signal

from typer.testing import CliRunner

from prefixq.cli.main import app


def invoke(*arguments, env=None, stdin=None):
    """Returns the exit_code, stdout and stderr. Undoes what a command sets for its process: signals and the log."""
    on_sigterm = signal.getsignal(signal.SIGTERM)
    log_handlers = logging.root.handlers[:]
    try:
        return CliRunner().invoke(app, list(map(str, arguments)), input=stdin, env=env, catch_exceptions=False)
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
        logging.root.handlers[:] = log_handlers
