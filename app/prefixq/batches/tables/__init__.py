"""A user's table, in CSV or JSON Lines: its rows as requests, and their answers as new columns."""
