"""Measure the queue at scale, on an empty Postgres database and a Redis of your own. The database is wiped."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from sqlalchemy import text

from benchmarks.process import serving
from benchmarks.workloads import prose, say
from prefixq.store import batches, claims, files, leases, models
from prefixq.store.database import Database
from prefixq.store.folder import open_folder
from prefixq.store.results import Result
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_worker.dispatch.dispatcher import Dispatcher
from prefixq_worker.inference.model_info import describe

RUBRIC_TOKENS = 3000
DONE = Result("completed", 200, {"choices": [{"text": "x" * 400}]})


def write_tickets(path: Path, tokenizer: Tokenizer, count: int) -> None:
    """Each line is padded with white space to 14 KB, which is what 3,000 tokens of a real vocabulary take."""
    rng, rubric = random.Random(0), ""
    while len(tokenizer.encode(rubric)) < RUBRIC_TOKENS:
        rubric += prose(rng, 1) + " "
    with path.open("w") as file:
        for number in range(count):
            body = {"messages": [say("system", rubric), say("user", prose(rng, 1))], "max_tokens": 1, "temperature": 0}
            print(
                json.dumps({"custom_id": str(number), "url": "/v1/chat/completions", "body": body}).ljust(14_000),
                file=file,
            )


def wiped(url: str) -> Database:
    with (database := Database(url)).write() as connection:
        connection.execute(text("DROP SCHEMA public CASCADE; CREATE SCHEMA public"))
    database.migrate()
    return database


def scalar(database: Database, query: str) -> float:
    with database.read() as connection:
        return float(connection.execute(text(query)).scalar_one())


def refuse_unless_empty(url: str) -> None:
    if scalar(Database(url), "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'"):
        raise SystemExit("the database has tables, and would be wiped; give an empty one")


def whole_service(url: str, broker_url: str, model: Path, tickets: Path, count: int) -> None:
    database, size = wiped(url), "SELECT pg_database_size(current_database())"
    prefixq = [sys.executable, "-m", "prefixq"]
    shared = ["--database-url", url, "--broker-url", broker_url, "--data-dir", str(tickets.parent / "data")]
    with ExitStack() as stack:
        for role in (["dispatcher"], ["worker", "--model", f"default={model}", "--threads", "1"]):
            process = stack.enter_context(
                subprocess.Popen([*prefixq, *role, *shared], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.terminate)
        client = stack.enter_context(serving([*prefixq, "api", *shared], "/v1/models/default", tickets.parent / "log"))
        empty, start, first = scalar(database, size), time.monotonic(), 0.0
        with tickets.open("rb") as content:
            file = client.post("/v1/files", files={"file": content}, data={"purpose": "batch"}).json()
        batch = client.post(
            "/v1/batches", json={"input_file_id": file["id"], "endpoint": "/v1/chat/completions"}
        ).json()
        while batch["status"] in ("validating", "in_progress", "finalizing"):
            time.sleep(0.5)
            batch = client.get(f"/v1/batches/{batch['id']}").json()
            first = first or (time.monotonic() - start) * bool(batch["request_counts"]["completed"])
        with client.stream("GET", f"/v1/files/{batch['output_file_id']}/content") as response:
            results = sum(1 for _ in response.iter_lines())
        print(
            f"{file['bytes'] / 1e6:.0f} MB, {results:,} results in {time.monotonic() - start:.0f} s, "
            f"the first after {first:.0f} s"
        )
        print(f"the API's peak memory: {_peak_of_api() / 1e6:.0f} MB")
    own = scalar(database, "SELECT avg(octet_length(response)) FROM jobs")
    print(
        f"database per job: {(scalar(database, size) - empty) / count:.0f} B, with a result of {own:.0f} B", flush=True
    )


def _peak_of_api() -> int:
    for child in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
        if "\0api\0" in Path(f"/proc/{child}/cmdline").read_text():
            return 1024 * int(Path(f"/proc/{child}/status").read_text().split("VmHWM:")[1].split()[0])
    raise SystemExit("the API has ended")


def queue_alone(url: str, card: models.ModelInfo, tickets: Path, count: int) -> None:
    """One process prepares all jobs, then claims them and commits a result for each, 32 at a time."""
    database = wiped(url)
    with database.write() as connection:
        model_pk = models.publish(connection, models.SERVICE, card)
        files.add(connection, tickets.name, None, scope=models.SERVICE, filename="", purpose="batch", bytes=0)
        batch, lease = batches.create(connection, models.SERVICE, tickets.name), leases.take(connection, model_pk, 9999)
    dispatcher, start = Dispatcher(database, open_folder(str(tickets.parent)), models.SERVICE, None), time.monotonic()
    while dispatcher.advance_batches():
        pass
    preparing = time.monotonic() - start

    def claim_and_undo() -> None:
        with suppress(InterruptedError), database.write() as connection:
            claims.claim(connection, lease, model_pk, 256, idle=True)
            raise InterruptedError

    def poll() -> None:
        with database.read() as connection:
            batches.get(connection, "default", batch.id)

    def report(queued: int) -> None:
        print(
            f"{queued:,} queued: a claim takes {_ms(claim_and_undo):.1f} ms, a status poll {_ms(poll):.2f} ms",
            flush=True,
        )

    report(count)
    with database.write() as connection:  # Nine more such batches, as copies.
        columns = "batch_pk, url, model_pk, priority, status, crashes, created_at, options, sort_key, chunks, tail"
        copies = f"SELECT id || n, line + n * {count}, {columns} FROM jobs, generate_series(1, 9) n"
        connection.execute(text(f"INSERT INTO jobs (id, line, {columns}) {copies}"))
        connection.execute(text("UPDATE batches SET total = 10 * total, prepared = 10 * prepared"))
    report(10 * count)

    start, done = time.monotonic(), 0
    while done < count:
        with database.write() as connection:
            jobs = claims.claim(connection, lease, model_pk, 256, idle=True).jobs
        for first in range(0, len(jobs), 32):
            with database.write() as connection:
                done += len(
                    leases.commit(connection, lease, {job.pk: DONE for job in jobs[first : first + 32]}).job_pks
                )
    running = (time.monotonic() - start) * count / done
    rates = (count / seconds for seconds in (preparing, running, preparing + running))
    print("jobs a second: {:.0f} prepared, {:.0f} claimed and committed, {:.0f} in all".format(*rates))


def _ms(action: Callable[[], None]) -> float:
    return 1000 * statistics.median(timeit.repeat(action, number=1, repeat=31))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database-url", required=True)
    parser.add_argument("--broker-url", required=True)
    parser.add_argument("--model", type=Path, required=True, help="a very small .gguf file")
    parser.add_argument("--jobs", type=int, default=50_000)
    arguments = parser.parse_args()
    refuse_unless_empty(arguments.database_url)
    _, card = describe(str(arguments.model), "default", None, 16)
    with tempfile.TemporaryDirectory() as folder:
        write_tickets(tickets := Path(folder, "tickets"), Tokenizer(card.tokenizer), arguments.jobs)
        whole_service(arguments.database_url, arguments.broker_url, arguments.model, tickets, arguments.jobs)
        queue_alone(arguments.database_url, card, tickets, arguments.jobs)


if __name__ == "__main__":
    main()
