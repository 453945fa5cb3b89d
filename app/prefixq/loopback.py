"""The names of this machine. No proxy can reach them, so requests to them ignore HTTP_PROXY."""

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
