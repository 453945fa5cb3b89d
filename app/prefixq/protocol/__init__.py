"""What users send and get: the endpoints, the shapes of requests and responses, and batch files."""
