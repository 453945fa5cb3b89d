"""Webhooks through the real commands."""

import pytest

from tests.support.cluster import Cluster
from tests.support.processes import line, serve, until
from tests.support.receiver import SECRET, Receiver

pytestmark = pytest.mark.slow


def test_a_receiver_that_is_down_gets_the_event_later_across_a_kill_of_the_dispatcher(llama, postgres, redis, tmp_path):
    receiver = Receiver()
    webhook = ("--webhook-url", receiver.url, "--webhook-secret", SECRET)
    with Cluster(tmp_path, postgres, redis, lease_seconds=20, dispatcher=webhook) as cluster:
        cluster.add_worker(llama)
        client = cluster.ready().client()
        batch = client.finish(client.submit([line("a")]))
        until(lambda: "was not delivered" in cluster.dispatcher.text())
        cluster.dispatcher.kill()
        assert (batch.status, client.counter("prefixq_undelivered_webhooks")) == ("completed", 1)
        with receiver:
            cluster.dispatcher.start()
            until(lambda: not client.counter("prefixq_undelivered_webhooks"))
    assert receiver.endings() == [("batch.completed", batch.id)]


def test_serve_announces_to_the_operators_address_and_to_none_that_a_tenant_names(llama, tmp_path):
    with (
        Receiver() as operators,
        Receiver() as tenants,
        serve(llama, tmp_path / "data", "--webhook-url", operators.url, "--webhook-secret", SECRET) as server,
    ):
        batch = server.finish(server.submit([line("a")], metadata={"webhook_url": tenants.url}))
        until(lambda: operators.requests)
    assert (operators.endings(), tenants.requests) == ([("batch.completed", batch.id)], [])
