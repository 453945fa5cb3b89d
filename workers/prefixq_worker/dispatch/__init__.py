"""The work that needs no weights: preparing jobs, finalizing batches and sweeping. Imports no torch."""
