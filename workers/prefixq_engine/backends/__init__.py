"""Where a model runs and in which precision. Layers ask a `Backend` for their operations, and know no kernel."""
