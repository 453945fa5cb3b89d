import logging
import threading

import pytest

from prefixq.store import batches, webhooks
from prefixq_worker.dispatch.webhook import Webhook, WebhookSender
from tests.support.commands import invoke
from tests.support.processes import until
from tests.support.receiver import SECRET, Receiver


def sender_to(site, receiver, secret=SECRET):
    return WebhookSender(site.queue.database, Webhook.parse(receiver.url, secret))


def finished(site, name):
    batch = site.submit(name, 1)
    site.settle()
    site.answer(1)
    site.settle()
    return batch


@pytest.mark.parametrize("secret", [SECRET, "any wörds"])
def test_every_kind_of_ending_is_announced_once_as_openai_would(site, secret):
    with Receiver(secret) as receiver:
        sender = sender_to(site, receiver, secret)
        completed = finished(site, "completed")
        refused = site.submit("refused", b"no JSON\n")
        cancelled, expired, unwritten = (site.submit(name, 1) for name in ("cancelled", "expired", "unwritten"))
        site.settle()
        site.cancel(cancelled)
        site.expire(expired)
        site.queue.do(batches.close_without_files, unwritten().pk, "output_not_written", "The disk is full.")
        site.settle()
        while sender.send_next():
            pass
    ended = {"completed": [completed], "failed": [refused, unwritten], "cancelled": [cancelled], "expired": [expired]}
    expected = [(f"batch.{status}", batch().id) for status, alike in ended.items() for batch in alike]
    assert sorted(receiver.endings()) == sorted(expected)
    first = receiver.events()[0]
    assert (type(first).__name__, first.object) == ("BatchCompletedWebhookEvent", "event")
    assert first.created_at == int(completed().completed_at)
    assert len({event.id for event in receiver.events()}) == 5


def test_attempts_back_off_repeat_the_events_id_and_log_no_address(site, caplog):
    receiver = Receiver()
    sender = sender_to(site, receiver)
    batch = finished(site, "in")

    def wait_after_attempt():
        site.set(batch, webhook_due_at=0)
        assert not sender.send_next()
        return batch().webhook_due_at - batch().now

    with caplog.at_level(logging.WARNING):
        waits = [wait_after_attempt()]
        with receiver:
            for receiver.status in (500, 404, 307):
                waits.append(wait_after_attempt())
            site.set(batch, webhook_attempts=5000)
            waits.append(wait_after_attempt())
            assert (sender.send_next(), len(receiver.requests), site.read(webhooks.undelivered)) == (False, 4, 1)
            receiver.status = 200
            site.set(batch, webhook_due_at=0)
            assert sender.send_next()
    assert waits == pytest.approx([1, 2, 4, 8, 600], abs=0.9)
    assert (len({event.id for event in receiver.events()}), site.read(webhooks.undelivered)) == (1, 0)
    assert "ConnectError" in caplog.text
    assert "answered 307" in caplog.text
    assert "hidden" not in caplog.text


def test_a_receiver_that_hangs_delays_no_batch_and_a_second_dispatcher_leaves_that_event_alone(site):
    with Receiver() as receiver:
        sender, second_sender = sender_to(site, receiver), sender_to(site, receiver)
        first = finished(site, "first")
        receiver.may_answer.clear()
        sending = threading.Thread(target=sender.send_next)
        sending.start()
        until(lambda: receiver.requests)
        assert not second_sender.send_next()
        assert first().webhook_due_at > first().now  # So it is tried again if this dispatcher dies now.
        assert finished(site, "second")().status == "completed"
        receiver.may_answer.set()
        sending.join()
    assert (len(receiver.requests), first().webhook_due_at) == (1, None)


def test_a_receiver_on_loopback_is_reached_without_the_proxy_and_with_the_operators_authority(
    site, tmp_path, monkeypatch
):
    receiver = Receiver()
    monkeypatch.setenv("SSL_CERT_FILE", str(receiver.use_tls(tmp_path)))
    with Receiver() as proxy, receiver:
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.port}")
        monkeypatch.setenv("no_proxy", "")
        sender = sender_to(site, receiver)
        batch = finished(site, "in")
        assert sender.send_next()
    assert receiver.endings() == [("batch.completed", batch().id)]


def test_batches_from_before_the_first_address_and_those_of_runs_are_not_announced(site):
    finished(site, "before")
    with Receiver() as receiver:
        sender = sender_to(site, receiver)
        of_a_run = site.queue.do(batches.create, "run", "file")
        site.queue.do(batches.move, of_a_run.pk, "validating", "failed")
        assert not sender.send_next()
    assert (receiver.requests, site.read(webhooks.undelivered)) == ([], 0)


@pytest.mark.parametrize("command", [["dispatcher"], ["serve", "--model", "absent.gguf"]], ids=lambda words: words[0])
@pytest.mark.parametrize(
    ("url", "secret", "named"),
    [
        ("127.0.0.1:1/hook", SECRET, "--webhook-url is not an HTTP address"),
        ("http://127.0.0.1:99999/", SECRET, "--webhook-url is not an HTTP address"),
        ("http://127.0.0.1:1/", "", "needs --webhook-secret"),
        ("http://127.0.0.1:1/", "whsec_", "needs --webhook-secret"),
        ("http://127.0.0.1:1/", "whsec_not base64", "not base64"),
    ],
)
def test_an_address_or_a_secret_that_cannot_work_is_refused_at_the_start(command, url, secret, named, tmp_path):
    result = invoke(*command, "--webhook-url", url, "--webhook-secret", secret, "--data-dir", tmp_path)
    assert (result.exit_code, named in result.stderr) == (2, True)
