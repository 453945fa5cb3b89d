"""The status page: read-only HTML for people, beside the JSON routes."""
