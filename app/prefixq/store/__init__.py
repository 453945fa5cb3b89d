"""The schema and every query. Functions take a connection, so that callers choose the transaction."""
