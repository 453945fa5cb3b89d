"""The kinds of state that layers keep, and the tensors behind the cache's slots. Nothing here computes."""
