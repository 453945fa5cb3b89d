"""One file per family of architectures, composed from `layers`."""
