"""From a step's logits to the next tokens of answers."""
