"""Which slots hold which prefix, and what goes when memory runs out. Imports no torch."""
