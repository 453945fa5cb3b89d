"""A receiver of webhooks on loopback, which checks each as users' code would."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai

from tests.support.servers import free_port

SECRET = "whsec_c2lnbnMgdGhlIHRlc3RzJyBldmVudHM="


class Receiver:
    """It listens only inside a `with` block. It answers with `status`, once `may_answer` is set."""

    def __init__(self, secret=SECRET):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/hook?token=hidden"
        self.status = 204
        self.may_answer = threading.Event()
        self.may_answer.set()
        self.requests = []
        self._secret = secret

    def __enter__(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                receiver.requests.append((body, dict(self.headers)))
                receiver.may_answer.wait(60)
                self.send_response(receiver.status)
                self.send_header("location", "/elsewhere")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.may_answer.set()
        self._server.shutdown()
        self._server.server_close()

    def events(self):
        """Raises unless the `openai` package accepts each one's signature."""
        webhooks = openai.OpenAI(api_key="unused", webhook_secret=self._secret).webhooks
        return [webhooks.unwrap(body, headers) for body, headers in self.requests]

    def endings(self):
        return [(event.type, event.data.id) for event in self.events()]
