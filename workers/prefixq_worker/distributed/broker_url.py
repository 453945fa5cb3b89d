"""Checks `--broker-url`, and makes TLS verify what it connects to. Celery by itself would verify nothing."""

from pathlib import Path
from urllib.parse import parse_qsl, quote, urlencode

from prefixq.store.database import StoreError
from prefixq.store.folder import without_password

SCHEMES = ("redis://", "rediss://", "redis+socket://")
CERTIFICATE_CHECKS = ("required", "optional", "none", "CERT_REQUIRED", "CERT_OPTIONAL", "CERT_NONE")
FILE_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


def checked_broker_url(url: str) -> str:
    """Return the URL for Celery, which may list others to fall back on after semicolons. Raises StoreError."""
    return ";".join(map(_checked, url.split(";")))


def _checked(url: str) -> str:
    address, _, query = url.partition("?")
    if not url.startswith(SCHEMES):
        raise StoreError(f"--broker-url is {without_password(url)!r}; give one like redis://localhost:6379/0")
    options = dict(parse_qsl(query))
    if not url.startswith("rediss://") and not any(name.startswith("ssl_") for name in options):
        return url

    check = options.setdefault("ssl_cert_reqs", "required")
    if check not in CERTIFICATE_CHECKS:
        raise StoreError(f"--broker-url has ssl_cert_reqs={check}; leave it out, or give 'required' or 'none'")
    options.setdefault("ssl_check_hostname", "false" if check in ("none", "CERT_NONE") else "true")
    for name in FILE_OPTIONS:
        if name in options and not Path(options[name]).is_file():
            raise StoreError(f"--broker-url has {name}={options[name]}, which is no file; give a PEM file's path")
    return f"{address}?{urlencode(options, quote_via=quote)}"
