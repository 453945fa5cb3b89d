"""The REST API, as the client commands use it."""

import time
from collections.abc import Iterator
from typing import IO, Any
from urllib.parse import quote

import httpx

from prefixq.protocol.json_text import to_json
from prefixq.protocol.objects import Json

PAGE = 1000
PATIENCE_SECONDS = 300
ENDED = ("completed", "failed", "cancelled", "expired")


class ClientError(Exception):
    """The message names the cause and the fix."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """Once the server has answered, it may be away for some minutes, as for a restart."""

    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            self.url = httpx.URL((url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1"))
            if api_key and not (api_key.isascii() and api_key.isprintable()):
                raise ClientError("--api-key holds characters that no key has; copy it again")
            headers = {"authorization": f"Bearer {api_key.strip()}"} if api_key else {}
            local = self.url.host in ("127.0.0.1", "localhost", "::1")  # Which no proxy can reach.
            timeout = httpx.Timeout(600, connect=10)
            self._http = httpx.Client(base_url=self.url, headers=headers, timeout=timeout, trust_env=not local)
        except httpx.InvalidURL as error:
            raise ClientError(f"--url is not valid ({error}); write it like http://127.0.0.1:8000") from None
        self._reached = False

    def upload(self, file: IO[bytes], name: str) -> Json:
        self._call("GET", "/v1/models")  # A wrong address or key shows before the file is sent.
        name = name.encode(errors="replace").decode()
        return self._call("POST", "/v1/files", files={"file": (name, file)}, data={"purpose": "batch"})

    def download(self, file_id: str, target: IO[bytes]) -> None:
        try:
            with self._http.stream("GET", f"/v1/files/{_segment(file_id)}/content") as response:
                if not response.is_success:
                    response.read()
                    raise _refusal(response)
                target.writelines(response.iter_bytes())
        except httpx.HTTPError as error:
            raise self._unreachable(error) from None

    def create_batch(self, submission: Json, idempotency_key: str) -> Json:
        headers = {"idempotency-key": idempotency_key, "content-type": "application/json"}
        return self._call("POST", "/v1/batches", content=to_json(submission), headers=headers)

    def batch(self, batch_id: str) -> Json:
        return self._call("GET", f"/v1/batches/{_segment(batch_id)}")

    def batches(self, limit: int) -> list[Json]:
        return list(self._call("GET", "/v1/batches", params={"limit": limit})["data"])

    def cancel(self, batch_id: str) -> Json:
        return self._call("POST", f"/v1/batches/{_segment(batch_id)}/cancel")

    def results(self, batch_id: str) -> Iterator[Json]:
        """Those that are finished, in input order."""
        page: Json = {"next": "0", "has_more": True}
        while page["has_more"]:
            query = {"order": "input", "after": page["next"], "limit": PAGE}
            page = self._call("GET", f"/v1/batches/{_segment(batch_id)}/results", params=query)
            yield from page["data"]

    def _call(self, method: str, path: str, **more: Any) -> Json:
        deadline = time.monotonic() + PATIENCE_SECONDS * self._reached
        while True:
            try:
                response = self._http.request(method, path, **more)
                if response.is_success:
                    answer, self._reached = dict(response.json()), True
                    return answer
                error = _refusal(response)
            except httpx.HTTPError as cause:
                error = self._unreachable(cause)
            except (ValueError, TypeError):
                raise ClientError(f"{self._shown} does not answer as prefixq does; check --url") from None
            if error.status not in (None, 502, 503, 504) or time.monotonic() >= deadline:
                raise error
            time.sleep(1)

    @property
    def _shown(self) -> str:
        return str(self.url.copy_with(userinfo=b""))

    def _unreachable(self, error: httpx.HTTPError) -> ClientError:
        return ClientError(f"cannot reach {self._shown} ({error}); start `prefixq serve`, or give --url")


def _segment(text: str) -> str:
    return quote(text, safe="", errors="replace").replace(".", "%2E") or "%20"


def _refusal(response: httpx.Response) -> ClientError:
    try:
        message = str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        message = f"the server answered {response.status_code}, and not as prefixq does; check --url"
    return ClientError(message + " Give it with --api-key." * (response.status_code == 401), response.status_code)
