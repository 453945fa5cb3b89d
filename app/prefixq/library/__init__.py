"""`prefixq.run` and `prefixq.load`: tables from Python."""
