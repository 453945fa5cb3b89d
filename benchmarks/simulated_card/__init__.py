"""The real worker against a simulated GPU: whether the host keeps a fast one busy."""
