"""How right /v1/decisions is with its wording and its scoring, and how fast against a generated `choice`."""
