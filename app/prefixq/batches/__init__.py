"""A user's batch file or table on its way in and out, for the commands and for Python callers alike.

`input.open_input` makes a valid batch file of it. `local` runs that on this machine, and `remote` on a server. `output`
writes the results. Nothing here prints or exits: a refusal is an `errors.BatchError`, and progress goes to callbacks.
"""
