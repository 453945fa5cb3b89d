"""Tokenizers, chat templates, stop rules and grammars. Imports no torch."""
