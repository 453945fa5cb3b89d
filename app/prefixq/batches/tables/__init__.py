"""A user's table in each format and kind of frame: how it is read, and how it is written with further columns.

`reading.read_table` tells a file's format. Nothing here knows of requests or answers.
"""
