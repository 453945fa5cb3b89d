"""The options of `serve` and `dispatcher` that say where the end of a batch is announced."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from prefixq.cli.failure import fail
from prefixq.cli.options import option

if TYPE_CHECKING:
    from prefixq_worker.dispatch.webhook import Webhook

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WebhookOptions:
    webhook_url: Annotated[
        str | None, option("--webhook-url", "Gets a signed POST when a batch has ended.", metavar="URL")
    ] = None
    webhook_secret: Annotated[
        str | None, option("--webhook-secret", "Signs those events. The receiver needs it too.", metavar="SECRET")
    ] = None

    def parse(self) -> "Webhook | None":
        """Returns None without an address. Ends the command if the address or the secret cannot be used."""
        from prefixq_worker.dispatch.webhook import Webhook

        if not self.webhook_url:
            if self.webhook_secret:
                log.warning("no webhook is sent, because --webhook-secret was given without --webhook-url")
            return None
        try:
            return Webhook.parse(self.webhook_url, self.webhook_secret)
        except ValueError as error:
            fail(str(error))
