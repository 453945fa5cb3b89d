"""GGUF in, tokens out. Knows no database, queue or HTTP."""
