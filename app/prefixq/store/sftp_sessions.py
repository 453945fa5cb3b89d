"""Connections to one SFTP server."""

import logging
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import SplitResult, unquote

import paramiko
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

log = logging.getLogger(__name__)

KNOWN_HOSTS = "~/.ssh/known_hosts"
CONNECT_SECONDS = 10
ANSWER_SECONDS = 60
MOST_IDLE = 8
FAILURES = (OSError, EOFError, paramiko.SSHException, paramiko.SFTPError)


class SftpSessions:
    """Lends each caller a connection of its own, since paramiko's cannot be shared. Any thread may use it."""

    def __init__(self, url: SplitResult) -> None:
        """Raises ValueError for a URL without a host or with a wrong port. It does not connect yet."""
        if not url.hostname:
            raise ValueError("it names no host")
        self._host = url.hostname
        self._port = url.port or 22
        self._user = url.username and unquote(url.username)
        self._password = url.password and unquote(url.password)
        self._host_keys = _HostKeys()
        self._idle: deque[paramiko.SFTPClient] = deque()

    @contextmanager
    def borrow(self) -> Iterator[paramiko.SFTPClient]:
        """Raises ConnectionError if the server cannot be reached or is lost, and another OSError if it refuses."""
        session = self._take_idle() or self._connect()
        is_reusable = False
        try:
            yield session
            is_reusable = True
        except FileNotFoundError:
            is_reusable = True
            raise
        except FAILURES as error:
            if isinstance(error, OSError) and not isinstance(error, TimeoutError) and _is_open(session):
                raise
            raise self._unreachable(error, "try again") from None
        finally:
            if is_reusable and len(self._idle) < MOST_IDLE:
                self._idle.append(session)
            else:
                session.get_channel().get_transport().close()

    def _take_idle(self) -> "paramiko.SFTPClient | None":
        with suppress(IndexError):
            while True:
                session = self._idle.pop()
                if _is_open(session):
                    return session
                session.get_channel().get_transport().close()
        return None

    def _connect(self) -> paramiko.SFTPClient:
        client = paramiko.SSHClient()
        try:
            self._host_keys.give_to(client)
            client.connect(
                self._host,
                self._port,
                username=self._user,
                password=self._password,
                allow_agent=not self._password,
                look_for_keys=not self._password,
                timeout=CONNECT_SECONDS,
                channel_timeout=CONNECT_SECONDS,
            )
            client.get_transport().sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.get_transport().set_keepalive(ANSWER_SECONDS)
            session = client.open_sftp()
        except FAILURES as error:
            client.close()
            if isinstance(error, paramiko.BadHostKeyException):
                raise self._unreachable(error, f"if its key was replaced, remove its line from {KNOWN_HOSTS}") from None
            raise self._unreachable(error, "check its address, and the password or the key in ~/.ssh") from None
        session.get_channel().settimeout(ANSWER_SECONDS)
        return session

    def _unreachable(self, error: Exception, fix: str) -> ConnectionError:
        reason = str(error) or type(error).__name__
        return ConnectionError(f"the SFTP server {self._host}:{self._port} cannot be used ({reason}); {fix}")


class _HostKeys:
    """As ssh's `StrictHostKeyChecking=accept-new`: a new host's key is recorded, and must then stay the same."""

    def __init__(self) -> None:
        self._path = Path(KNOWN_HOSTS).expanduser()
        self._unsaved: list[str] = []

    def give_to(self, client: paramiko.SSHClient) -> None:
        saved = self._path.read_text(errors="replace").splitlines() if self._path.is_file() else []
        for line in (*saved, *self._unsaved):
            # paramiko's own reader gives up at a line that it does not know, such as a certificate authority's.
            with suppress(InvalidHostKey, paramiko.SSHException):
                if not line.startswith("#") and (entry := HostKeyEntry.from_line(line)):
                    for host in entry.hostnames:
                        client.get_host_keys().add(host, entry.key.get_name(), entry.key)
        client.set_missing_host_key_policy(self)

    def missing_host_key(self, client: paramiko.SSHClient, host: str, key: paramiko.PKey) -> None:
        log.warning("%s is not in %s; its key %s is trusted from now on", host, KNOWN_HOSTS, key.fingerprint)
        line = f"{host} {key.get_name()} {key.get_base64()}"
        try:
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            with self._path.open("a") as file:
                file.write(f"\n{line}\n")  # The last line may not have been ended.
        except OSError:
            self._unsaved.append(line)


def _is_open(session: paramiko.SFTPClient) -> bool:
    channel = session.get_channel()
    return bool(channel.get_transport().is_active() and not channel.closed)
