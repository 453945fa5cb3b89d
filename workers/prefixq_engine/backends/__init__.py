"""Where a model runs and in which precision. Layers ask a backend for their operations, and know no kernel."""
