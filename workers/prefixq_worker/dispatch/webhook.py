"""Tells the operator's address that a batch has ended, with OpenAI's event and a Standard Webhooks signature."""

import base64
import hmac
import json
import logging
import time
from dataclasses import dataclass, field
from typing import Self

import httpx

from prefixq.loopback import LOOPBACK_HOSTS
from prefixq.store import webhooks
from prefixq.store.columns import Record
from prefixq.store.database import Database

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
ATTEMPT_SECONDS = 30
"""If the dispatcher dies during an attempt, the next one is due so long after its start."""
LONGEST_WAIT_SECONDS = 600
BASE64_PREFIX = "whsec_"
NEW_SECRET = 'make one with `echo "whsec_$(openssl rand -base64 32)"`, and give it to the receiver too'


@dataclass(frozen=True)
class Webhook:
    """Where events go, and the key that signs them. An address may hold a token, so neither is ever logged."""

    url: httpx.URL = field(repr=False)
    key: bytes = field(repr=False)

    @classmethod
    def parse(cls, url: str, secret: str | None) -> Self:
        """Take the two options as they were typed. Raises ValueError, which names the cause and the fix."""
        return cls(_parse_url(url), _parse_secret(secret))

    def headers(self, event_id: str, body: bytes) -> dict[str, str]:
        """Return the headers of an attempt that is made now."""
        timestamp = str(int(time.time()))
        signature = hmac.digest(self.key, f"{event_id}.{timestamp}.".encode() + body, "sha256")
        return {
            "content-type": "application/json",
            "user-agent": "prefixq",
            "webhook-id": event_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }


class WebhookSender:
    """Delivers each event at least once. Several may work on one database. Make it before any batch is ended."""

    def __init__(self, database: Database, webhook: Webhook) -> None:
        self._database = database
        self._webhook = webhook
        # A transport of its own ignores proxies, and still trusts SSL_CERT_FILE.
        transport = httpx.HTTPTransport() if webhook.url.host in LOOPBACK_HOSTS else None
        self._http = httpx.Client(timeout=TIMEOUT_SECONDS, transport=transport)
        with database.write() as connection:
            webhooks.enable(connection)

    def send_next(self) -> bool:
        """Make one attempt, if one is due. Returns whether to go on at once, which is not so after a failure."""
        with self._database.read() as connection:
            batch = webhooks.next_due(connection)
        if batch is None:
            return False
        with self._database.write() as connection:
            if not webhooks.start_attempt(connection, batch, ATTEMPT_SECONDS):
                return True

        failure = self._post(batch)
        if failure is None:
            with self._database.write() as connection:
                webhooks.mark_delivered(connection, batch.pk)
            return True
        wait = min(2**batch.webhook_attempts, LONGEST_WAIT_SECONDS)
        with self._database.write() as connection:
            webhooks.put_off(connection, batch.pk, wait)
        message = "the webhook of %s was not delivered (%s); it is tried again in %d s"
        log.warning(message, batch.id, failure, wait, extra={"fields": {"batch": batch.id}})
        return False

    def _post(self, batch: Record) -> str | None:
        """Return why the receiver did not take the batch's event, or None if it did."""
        event_id = f"evt_{batch.id.removeprefix('batch_')}"
        event = {
            "object": "event",
            "id": event_id,
            "type": f"batch.{batch.status}",
            "created_at": int(batch.ended_at),
            "data": {"id": batch.id},
        }
        body = json.dumps(event).encode()
        headers = self._webhook.headers(event_id, body)
        try:
            # As a stream, so that the answer's body is never read.
            with self._http.stream("POST", self._webhook.url, content=body, headers=headers) as response:
                return None if response.is_success else f"the receiver answered {response.status_code}"
        except httpx.HTTPError as error:
            return f"{type(error).__name__}: {error}"


def _parse_url(text: str) -> httpx.URL:
    problem = "--webhook-url is not an HTTP address; write it like https://example.com/batch-ended"
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        raise ValueError(problem) from None
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 80) < 65536:
        raise ValueError(problem)
    return url


def _parse_secret(secret: str | None) -> bytes:
    """Return the key, as the `openai` package derives it."""
    secret = (secret or "").strip()
    if not secret.removeprefix(BASE64_PREFIX):
        raise ValueError(f"--webhook-url needs --webhook-secret, which signs the events; {NEW_SECRET}")
    if not secret.startswith(BASE64_PREFIX):
        return secret.encode()
    try:
        return base64.b64decode(secret.removeprefix(BASE64_PREFIX), validate=True)
    except ValueError:
        raise ValueError(f"--webhook-secret starts with whsec_, but the rest is not base64; {NEW_SECRET}") from None
