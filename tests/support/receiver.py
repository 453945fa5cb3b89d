"""A receiver of webhooks on loopback, which checks each as users' code would."""

import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai

from tests.support.programs import program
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
        self._tls = None

    def use_tls(self, folder):
        """Returns its certificate, which is its own authority."""
        certificate, key = folder / "certificate.pem", folder / "key.pem"
        command = [program("openssl"), "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
        subprocess.run(command, check=True, capture_output=True)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(certificate, key)
        self.url = self.url.replace("http:", "https:")
        return certificate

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
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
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
