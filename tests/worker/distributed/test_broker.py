"""Which broker a process talks to, and whether it believes it."""

import json
import subprocess
import sys

import pytest

from prefixq.store.database import Database, StoreError, default_url
from prefixq_worker.distributed.broker_url import checked_broker_url
from tests.support.servers import TlsRedis

# In a process of its own, since a broker's threads last as long as their process.
CONNECT = """
import json, sys
from prefixq.store.database import Database
from prefixq_worker.distributed.broker import Broker
database = Database(sys.argv[1])
for url in sys.argv[2:]:
    broker = Broker(url, database)
    ports = [broker.app.connection_for_read().port, broker.app.connection_for_write().port]
    print(json.dumps({"up": broker.is_up(), "ports": ports, "backend": broker.app.conf.result_backend}))
"""


@pytest.fixture(scope="module")
def tls_redis():
    with TlsRedis() as running:
        yield running


def test_tls_checks_certificate_and_name_and_no_variable_of_celery_counts(tls_redis, redis, tmp_path, monkeypatch):
    database = Database(default_url(tmp_path))
    database.migrate()
    database.close()
    for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"):
        monkeypatch.setenv(f"CELERY_{name}", redis.url.replace("//", "//:secret@"))
    monkeypatch.setenv("CELERY_CONFIG_MODULE", "another_application")
    certified, other_name = (f"rediss://{host}:{tls_redis.port}/0" for host in ("127.0.0.1", "localhost"))
    trusting = f"?ssl_ca_certs={tls_redis.certificate}"
    expected = {
        certified: False,
        other_name + trusting: False,
        certified + trusting: True,
        other_name + trusting + "&ssl_check_hostname=false": True,
        other_name + "?ssl_cert_reqs=none": True,
    }

    result = subprocess.run([sys.executable, "-c", CONNECT, database.url, *expected], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    seen = [json.loads(text) for text in result.stdout.splitlines()]
    assert seen == [{"up": up, "ports": [tls_redis.port] * 2, "backend": None} for up in expected.values()]
    for cause in ("self-signed certificate", "Hostname mismatch", "CELERY_BROKER_URL is ignored"):
        assert cause in result.stderr
    assert "secret" not in result.stderr


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("amqp://user:secret@host", "give one like redis://"),
        ("rediss://:secret@host?ssl_cert_reqs=requird", "ssl_cert_reqs=requird"),
        ("rediss://:secret@host?ssl_ca_certs=missing.pem", "missing.pem, which is no file"),
    ],
)
def test_a_url_that_would_not_do_what_it_says_is_refused_without_its_password(url, message):
    with pytest.raises(StoreError, match=message) as refusal:
        checked_broker_url(url)
    assert "secret" not in str(refusal.value)


def test_each_broker_to_fall_back_on_is_checked_too():
    checks = "?ssl_cert_reqs=required&ssl_check_hostname=true"
    assert (
        checked_broker_url("rediss://a/0;rediss://b/0;redis://c/0")
        == f"rediss://a/0{checks};rediss://b/0{checks};redis://c/0"
    )
