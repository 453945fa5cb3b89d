"""Tokenizer, chat template and stop rules. Imports no torch."""
