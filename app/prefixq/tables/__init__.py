"""A user's table as a batch, and the answers as a table."""
