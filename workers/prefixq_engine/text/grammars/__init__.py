"""From an answer's required format to the tokens that may come next."""
