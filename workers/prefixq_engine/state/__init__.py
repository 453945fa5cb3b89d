"""The tensors behind the slots that the scheduler hands out."""
