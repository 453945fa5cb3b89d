"""A client of the REST API. It returns the API's JSON objects as dicts."""

import time
from collections.abc import Iterator
from typing import IO, Any
from urllib.parse import quote

import httpx

from prefixq.loopback import LOOPBACK_HOSTS
from prefixq.protocol.json_text import to_json
from prefixq.protocol.objects import Json

RESULTS_PER_PAGE = 1000
RETRY_SECONDS = 300
RETRIED_STATUSES = (None, 502, 503, 504)
ENDED = ("completed", "failed", "cancelled", "expired")


class ClientError(Exception):
    """A call failed. The message names the cause and the fix, and `status` is the HTTP status if there was one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """Every method raises ClientError if the server refuses or cannot be reached.

    Once the server has answered, all calls but `download` are tried again for five minutes, which outlasts a restart.
    """

    def __init__(self, url: str, api_key: str | None) -> None:
        """`url` may lack its scheme, and may end in /v1."""
        if "://" not in url:
            url = f"http://{url}"
        headers = {}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise ClientError("--api-key holds characters that no key has; copy it again")
            headers["authorization"] = f"Bearer {api_key.strip()}"
        try:
            self.url = httpx.URL(url.rstrip("/").removesuffix("/v1"))
            self._http = httpx.Client(
                base_url=self.url,
                headers=headers,
                timeout=httpx.Timeout(600, connect=10),
                trust_env=self.url.host not in LOOPBACK_HOSTS,
            )
        except httpx.InvalidURL as error:
            raise ClientError(f"--url is not valid ({error}); write it like http://127.0.0.1:8000") from None
        self._has_answered = False

    def upload(self, file: IO[bytes], name: str) -> Json:
        """Uploads a batch file from its start, and returns the file object."""
        self._call("GET", "/v1/models")  # A wrong address or key shows before the file is sent.
        file.flush()  # httpx asks the system for its size.
        name = name.encode(errors="replace").decode()
        return self._call("POST", "/v1/files", files={"file": (name, file)}, data={"purpose": "batch"})

    def download(self, file_id: str, target: IO[bytes]) -> None:
        """Writes a file's content to `target`."""
        try:
            with self._http.stream("GET", f"/v1/files/{_segment(file_id)}/content") as response:
                if not response.is_success:
                    response.read()
                    raise _refusal(response)
                target.writelines(response.iter_bytes())
        except httpx.HTTPError as error:
            raise self._unreachable(error) from None

    def create_batch(self, submission: Json, idempotency_key: str) -> Json:
        """Takes the body of POST /v1/batches, and returns the batch. The same key gives the same batch again."""
        headers = {"idempotency-key": idempotency_key, "content-type": "application/json"}
        return self._call("POST", "/v1/batches", content=to_json(submission), headers=headers)

    def batch(self, batch_id: str) -> Json:
        """Returns the batch as it is now."""
        return self._call("GET", f"/v1/batches/{_segment(batch_id)}")

    def batches(self, limit: int) -> list[Json]:
        """Returns the latest batches, newest first."""
        page = self._call("GET", "/v1/batches", params={"limit": limit})
        batches = list(page["data"])
        while page["has_more"] and len(batches) < limit:  # A page of large objects is short.
            page = self._call("GET", "/v1/batches", params={"limit": limit - len(batches), "after": page["last_id"]})
            batches += page["data"]
        return batches

    def cancel(self, batch_id: str) -> Json:
        """Asks for the batch to be cancelled, and returns it."""
        return self._call("POST", f"/v1/batches/{_segment(batch_id)}/cancel")

    def results(self, batch_id: str) -> Iterator[Json]:
        """Yields the output line of each request that has ended, in input order."""
        page: Json = {"next": "0", "has_more": True}
        while page["has_more"]:
            query = {"order": "input", "after": page["next"], "limit": RESULTS_PER_PAGE}
            page = self._call("GET", f"/v1/batches/{_segment(batch_id)}/results", params=query)
            yield from page["data"]

    def _call(self, method: str, path: str, **options: Any) -> Json:
        deadline = time.monotonic() + (RETRY_SECONDS if self._has_answered else 0)
        while True:
            try:
                response = self._http.request(method, path, **options)
                if response.is_success:
                    answer = dict(response.json())
                    self._has_answered = True
                    return answer
                error = _refusal(response)
            except httpx.HTTPError as cause:
                error = self._unreachable(cause)
            except (ValueError, TypeError):
                message = f"{self._url_without_password} does not answer as prefixq does; check --url"
                raise ClientError(message) from None
            if error.status not in RETRIED_STATUSES or time.monotonic() >= deadline:
                raise error
            time.sleep(1)

    @property
    def _url_without_password(self) -> str:
        return str(self.url.copy_with(userinfo=b""))

    def _unreachable(self, error: httpx.HTTPError) -> ClientError:
        return ClientError(f"cannot reach {self._url_without_password} ({error}); start `prefixq serve`, or give --url")


def _segment(text: str) -> str:
    """Returns the text as one segment of a path, so that no id can lead to another route."""
    return quote(text, safe="", errors="replace").replace(".", "%2E") or "%20"


def _refusal(response: httpx.Response) -> ClientError:
    try:
        message = str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        message = f"the server answered {response.status_code}, and not as prefixq does; check --url"
    if response.status_code == 401:
        message += " Give it with --api-key."
    return ClientError(message, response.status_code)
