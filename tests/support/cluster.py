"""The service as separate processes, each with a data folder of its own."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import httpx
import openai

from prefixq.store.database import Database
from tests.support.commands import invoke
from tests.support.processes import PREFIXQ, Server, until
from tests.support.servers import free_port

PLAIN_HTTP = {"trust_env": False, "verify": False}
"""The servers speak HTTP on loopback, so a client need not spend time loading certificates."""


class Process:
    def __init__(self, command, environment, log):
        self._command, self._environment, self.log = command, environment, log
        self.start()

    def start(self):
        with self.log.open("w") as log:
            self.popen = subprocess.Popen(self._command, env=self._environment, stdout=log, stderr=log)
        return self

    def ready(self):
        until(lambda: self.popen.poll() is not None or any(word in self.text() for word in ('"ready', '"listening')))
        assert self.popen.poll() is None, self.text()
        return self

    def kill(self):
        self.popen.kill()
        self.popen.wait()
        return self

    def text(self):
        return self.log.read_text()

    def events(self, message):
        entries = (json.loads(line) for line in self.text().split("\n")[:-1] if line.startswith("{"))
        return [entry for entry in entries if entry["message"] == message]


class Cluster(ExitStack):
    def __init__(self, folder, postgres, redis, lease_seconds=3, api=(), dispatcher=()):
        """`api` and `dispatcher` are further arguments of those commands. None starts no dispatcher."""
        super().__init__()
        self.folder, self.url, self.port, self.workers = folder, postgres.new_database(), free_port(), []
        self.database = Database(self.url)
        self.callback(self.database.close)
        self.database.migrate()
        settings = {"DATABASE_URL": self.url, "BROKER_URL": redis.url, "LEASE_SECONDS": lease_seconds, "THREADS": 1}
        self.environment = os.environ | {f"PREFIXQ_{name}": str(value) for name, value in settings.items()}
        files = ("--files-url", folder / "files")
        self.api = self.spawn("api", "api", "--port", self.port, *files, *api)
        self.dispatcher = None if dispatcher is None else self.spawn("dispatcher", "dispatcher", *files, *dispatcher)

    def spawn(self, name, *arguments, fault=None):
        """`fault` is Python that runs first, in the same process."""
        launcher = [sys.executable, "-c", f"{fault}\nfrom prefixq.cli.main import main\nmain()"] if fault else [PREFIXQ]
        command = [*launcher, *map(str, arguments), "--data-dir", str(self.folder / name)]
        process = Process(command, self.environment, self.folder / f"{name}.log")
        self.callback(process.kill)
        return process

    def add_worker(self, model, *options, name="default", fault=None):
        port = free_port()
        arguments = ("worker", "--model", f"{name}={model}", "--metrics-port", port, *options)
        self.workers.append(self.spawn(f"worker{len(self.workers)}", *arguments, fault=fault))
        self.workers[-1].port = port
        return self.workers[-1]

    def ready(self):
        for process in filter(None, (self.api, self.dispatcher, *self.workers)):
            process.ready()
        return self

    def client(self, key="ignored", port=None):
        url, headers = f"http://127.0.0.1:{port or self.port}", {"authorization": f"Bearer {key}"}
        http = self.enter_context(httpx.Client(base_url=url, timeout=150, headers=headers, **PLAIN_HTTP))
        transport = openai.DefaultHttpxClient(**PLAIN_HTTP)
        official = self.enter_context(
            openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=8, http_client=transport)
        )
        return Server(self.api.popen, http, official, self.api.log)

    def command(self, *arguments):
        return invoke(*arguments, env=self.environment)

    def sql(self, query):
        with self.database.read() as connection:
            result = connection.exec_driver_sql(query)
            return [tuple(row) for row in result] if result.returns_rows else None
