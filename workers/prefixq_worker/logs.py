"""The log format of every process."""

import logging


def configure_logs() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in ("prefixq", "prefixq_worker", "prefixq_engine"):
        logging.getLogger(package).setLevel(logging.INFO)
