"""Hugging Face's side of a download, on loopback, for the real client to talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

REPO = "owner/repo"
INFO = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(/revision/(?P<revision>[^/]+))?")
LISTING = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)/tree/(?P<revision>[^/]+)")
FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


class Hub:
    """Has one repository."""

    def __init__(self):
        self.commits = {}
        self.refs = {}
        self.token = None
        """If set, the repository is gated: anyone may list it, and only this token reads its files."""
        self.is_down = False
        self.requests = 0
        self.downloaded = []

    def commit(self, files, ref="main"):
        """Makes `files`, a mapping from names to bytes, the whole of a new commit. Returns its hash."""
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        self.refs[ref] = commit
        return commit

    def answer(self, method, path, authorization):
        """Returns the status, the headers and the body."""
        self.requests += 1
        asked = INFO.fullmatch(path) or LISTING.fullmatch(path) or FILE.fullmatch(path)
        if not asked or asked["repo"] != REPO:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        revision = unquote(asked["revision"] or "main")
        commit = self.refs.get(revision, revision)
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if asked.re is INFO:
            return 200, {}, json.dumps({"id": REPO, "sha": commit}).encode()
        files = self.commits[commit]
        if asked.re is LISTING:
            entries = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            return 200, {}, json.dumps(entries).encode()
        if self.token and not authorization:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if self.token and authorization != f"Bearer {self.token}":
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        name = unquote(asked["name"])
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if method == "GET":
            self.downloaded.append(name)
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(files[name]).hexdigest()}"'}, files[name]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        if hub.is_down:
            return  # The connection closes without an answer.
        status, headers, body = hub.answer(self.command, urlsplit(self.path).path, self.headers["Authorization"])
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_hub(monkeypatch, folder):
    """Points this process's client at a new `Hub`, with its cache in `folder`, and without the user's token."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_TOKEN_PATH": str(folder / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
            huggingface_hub.close_session()
