"""float32 in plain torch. It defines the right result of every operation, for the other backends too."""
