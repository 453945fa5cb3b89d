"""Answers whose thinking is no block between two tokens, and the choice among all kinds of answer."""
