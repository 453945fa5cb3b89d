"""Finding, converting and reading model files."""
