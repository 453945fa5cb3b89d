"""Batch inference for GGUF models that computes each shared prompt prefix once."""
