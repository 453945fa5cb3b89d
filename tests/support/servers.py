"""Real, throwaway servers on free loopback ports."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import dedent
from urllib.parse import quote

import psutil
import psycopg
import redis

from tests.support.processes import until
from tests.support.programs import environment_of, program


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


UNPRIVILEGED = {"user": "nobody"} if os.geteuid() == 0 else {}


class _Server:
    user = {}
    launcher = ()
    environment = None
    abrupt = signal.SIGKILL

    def __enter__(self):
        self.port, self.folder = free_port(), Path(tempfile.mkdtemp(prefix="prefixq-test-"))
        if self.user:
            shutil.chown(self.folder, "nobody")
        self.prepare()
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self.folder)

    def prepare(self):
        pass

    def start(self):
        command = [*self.launcher, *self.command()]
        options = {"cwd": self.folder, "env": self.environment, **self.user}
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **options)
        until(lambda: self._process.poll() is not None or self.answers())
        assert self._process.poll() is None, (self.folder / "log").read_text()

    def stop(self):
        """As in a power cut: nothing is shut down in good order."""
        self._process.send_signal(self.abrupt)
        self._process.wait()


class Postgres(_Server):
    user = UNPRIVILEGED  # It refuses to run as root.
    abrupt = signal.SIGQUIT

    def prepare(self):
        command = [program("initdb"), "-D", "data", "-U", "prefixq", "-A", "trust", "-E", "UTF8", "--locale=C", "-N"]
        subprocess.run(command, check=True, capture_output=True, cwd=self.folder, **self.user)

    def command(self):
        return [program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-c", "fsync=off"]

    def url(self, name="postgres"):
        return f"postgresql://prefixq@127.0.0.1:{self.port}/{name}"

    def answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True

    @contextmanager
    def frozen(self):
        """Stop all of its processes with SIGSTOP. Connections stay open, and nothing answers."""
        server = psutil.Process(self._process.pid)
        server.suspend()
        processes = [server, *server.children(recursive=True)]
        try:
            _signal_all(processes, signal.SIGSTOP)
            yield
        finally:
            _signal_all(processes, signal.SIGCONT)

    def keep_databases_on(self, disk):
        """Start again with a `SmallDisk` in place of the folder that holds the tables and the temporary files."""
        self.stop()
        base = self.folder / "data/base"
        subprocess.run(["cp", "-a", base, disk.outside], check=True)
        shutil.rmtree(base)
        base.symlink_to(disk.path / "base")
        nobody = pwd.getpwnam("nobody")
        self.launcher = [*disk.enter, f"--wdns={self.folder}", f"--setuid={nobody.pw_uid}", f"--setgid={nobody.pw_gid}"]
        self.user = {}
        self.start()

    def new_database(self):
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name).replace("://", "+psycopg://")


class PgBouncer(_Server):
    """Stands before a Postgres in transaction mode, and hands out each database's sessions in turn."""

    user = UNPRIVILEGED

    def __init__(self, postgres, sessions):
        self._postgres = postgres
        self._sessions = sessions
        self.environment = environment_of("pgbouncer")

    def prepare(self):
        settings = f"""
            [databases]
            * = host=127.0.0.1 port={self._postgres.port} user=prefixq
            [pgbouncer]
            listen_addr = 127.0.0.1
            listen_port = {self.port}
            unix_socket_dir =
            auth_type = any
            pool_mode = transaction
            default_pool_size = {self._sessions}
            server_round_robin = 1
            query_wait_timeout = 30
        """
        (self.folder / "pgbouncer.ini").write_text(dedent(settings))

    def command(self):
        return [program("pgbouncer"), "pgbouncer.ini"]

    def answers(self):
        return _listens(self.port)

    def new_database(self):
        return self._postgres.new_database().replace(f":{self._postgres.port}/", f":{self.port}/")


class Redis(_Server):
    def command(self):
        return [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    @property
    def client(self):
        return redis.Redis.from_url(self.url)

    def answers(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()


class TlsRedis(Redis):
    """Speaks only TLS, with a certificate that is its own authority and names only 127.0.0.1."""

    def prepare(self):
        self.certificate = self.folder / "certificate.pem"
        command = [program("openssl"), "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        command += ["-keyout", "key.pem", "-out", self.certificate]
        subprocess.run(command, check=True, capture_output=True, cwd=self.folder)

    def command(self):
        tls = ["--tls-port", str(self.port), "--tls-auth-clients", "no"]
        tls += ["--tls-cert-file", self.certificate, "--tls-key-file", "key.pem"]
        return [*super().command(), "--port", "0", *tls]

    @property
    def url(self):
        return f"rediss://127.0.0.1:{self.port}/0?ssl_ca_certs={self.certificate}"


class Sftp(_Server):
    """rclone's SFTP server, which needs no account on the machine. It serves `root`, to one user of its own."""

    FILE_BYTES = 2 << 20
    PASSWORD = "p@ss/word"
    launcher = ("sh", "-c", f'trap "" XFSZ; ulimit -f {FILE_BYTES // 512}; exec "$@"', "sh")
    """A file that is larger is refused, as on a full disk."""

    def prepare(self):
        self.root = self.folder / "root"
        self.root.mkdir()
        (self.folder / "home/.ssh").mkdir(parents=True)
        self.host_key = self._new_key("host_key")
        self.user_key = self._new_key("home/.ssh/id_ecdsa")
        (self.folder / "authorized_keys").write_text(self.user_key)

    def _new_key(self, name):
        """Write the private key, and return the public one."""
        import paramiko

        key = paramiko.ECDSAKey.generate()
        key.write_private_key_file(self.folder / name)
        return f"{key.get_name()} {key.get_base64()}"

    def command(self):
        command = [program("rclone"), "serve", "sftp", "root", "--addr", f"127.0.0.1:{self.port}", "--key", "host_key"]
        command += ["--user", "prefixq", "--pass", self.PASSWORD, "--authorized-keys", "authorized_keys"]
        return [*command, "--config", "", "--cache-dir", "cache", "--dir-cache-time", "0"]

    def answers(self):
        return _listens(self.port)

    def url(self, path, password=None):
        user = f"prefixq:{quote(password, safe='')}" if password else "prefixq"
        return f"sftp://{user}@127.0.0.1:{self.port}/{quote(path)}"

    def log_in(self, monkeypatch):
        """Give the test, and the processes that it starts, a home folder with the key and none of the user's own."""
        monkeypatch.setenv("HOME", str(self.folder / "home"))
        monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
