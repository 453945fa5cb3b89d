import httpx

from prefixq.client import Client


def test_the_latest_batches_are_gathered_from_short_pages():
    def two_at_a_time(request):
        first = int(request.url.params.get("after", 0)) + 1
        ids = range(first, first + min(2, int(request.url.params["limit"])))
        return httpx.Response(200, json={"data": [{"id": each} for each in ids], "last_id": ids[-1], "has_more": True})

    client = Client("127.0.0.1", None)
    client._http = httpx.Client(base_url=client.url, transport=httpx.MockTransport(two_at_a_time))
    assert [batch["id"] for batch in client.batches(5)] == [1, 2, 3, 4, 5]
