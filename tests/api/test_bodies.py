import asyncio
import json
import threading

from fastapi import Request

from prefixq.api.bodies import MEDIUM_BYTES, JsonBodies


def request_of(name, padding):
    async def receive():
        return {"type": "http.request", "body": json.dumps({"name": name, "padding": "x" * padding}).encode()}

    return Request({"type": "http", "headers": []}, receive)


def test_large_bodies_are_handled_one_at_a_time_by_turns_and_hold_up_no_other():
    bodies = JsonBodies()
    handled = []
    started = threading.Event()
    may_end = threading.Event()

    def handler(body):
        handled.append(body["name"])
        if body["name"] == "busy":
            started.set()
            assert may_end.wait(60)

    def send(tenant, padding):
        return asyncio.create_task(bodies.handle(request_of(tenant, padding), tenant, handler))

    async def scenario():
        large = [send("busy", MEDIUM_BYTES) for _ in range(4)]
        await asyncio.to_thread(started.wait)
        large.append(send("other", MEDIUM_BYTES))
        await send("small", 10)
        await send("medium", MEDIUM_BYTES // 2)
        while not bodies._large._turns["other"].locked():
            await asyncio.sleep(0)
        assert handled == ["busy", "small", "medium"]
        may_end.set()
        await asyncio.gather(*large)

    asyncio.run(scenario())
    assert handled[3:] == ["other", "busy", "busy", "busy"]
