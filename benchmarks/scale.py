"""Measure the queue at scale, on an empty Postgres database and a Redis of your own. The database is wiped.

Exits with 1 if a target is missed.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from sqlalchemy import text

from benchmarks.process import Server, connect, started
from benchmarks.workloads import prose, say
from prefixq.protocol.objects import Json
from prefixq.store import batches, claims, files, leases, models
from prefixq.store.database import Database
from prefixq.store.folder import open_folder
from prefixq.store.results import Result
from prefixq.store.schema import ENDED_BATCH
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_worker.dispatch.dispatcher import Dispatcher
from prefixq_worker.inference.model_info import describe

PARTS = ("service", "neighbour", "queue")
PREFIXQ = (sys.executable, "-m", "prefixq")
CHAT = "/v1/chat/completions"
RUBRIC_TOKENS = 3000
LINE_BYTES = 14_000
"""What 3,000 tokens of a real vocabulary take."""
DONE = Result("completed", 200, {"choices": [{"text": "x" * 400}]})
CLAIM_JOBS = 256
COMMIT_JOBS = 32

LARGE_BATCHES = 20
LARGE_BATCH_LINES = 20_000
PROBES = 5
MOST_DELAY_SECONDS = 5
LEAST_JOBS_A_SECOND = 1000


@dataclass(frozen=True)
class Setup:
    database_url: str
    broker_url: str
    model: Path
    folder: Path


def request_line(number: int, messages: list[Json]) -> str:
    body = {"messages": messages, "max_tokens": 1, "temperature": 0}
    return json.dumps({"custom_id": str(number), "url": CHAT, "body": body})


def write_tickets(path: Path, tokenizer: Tokenizer, count: int) -> None:
    """Write short texts behind one rubric. Each line is padded with white space to `LINE_BYTES`."""
    rng = random.Random(0)
    rubric = ""
    while len(tokenizer.encode(rubric)) < RUBRIC_TOKENS:
        rubric += prose(rng, 1) + " "
    with path.open("w") as file:
        for number in range(count):
            messages = [say("system", rubric), say("user", prose(rng, 1))]
            print(request_line(number, messages).ljust(LINE_BYTES), file=file)


def write_questions(path: Path, count: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            print(request_line(number, [say("user", prose(rng, 1))]), file=file)


def wiped(url: str) -> Database:
    database = Database(url)
    with database.write() as connection:
        connection.execute(text("DROP SCHEMA public CASCADE; CREATE SCHEMA public"))
    database.migrate()
    return database


def scalar(database: Database, query: str) -> float:
    with database.read() as connection:
        return float(connection.execute(text(query)).scalar_one())


def refuse_unless_empty(url: str) -> None:
    if scalar(Database(url), "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'"):
        raise SystemExit("the database has tables, and would be wiped; give an empty one")


@contextmanager
def running_service(setup: Setup) -> Iterator[Server]:
    """Start a dispatcher, a worker with one thread and the API. Gives the API once the model is published."""
    shared = ["--database-url", setup.database_url, "--broker-url", setup.broker_url]
    shared += ["--data-dir", str(setup.folder / "data")]
    with ExitStack() as stack:
        for role in (["dispatcher"], ["worker", "--model", f"default={setup.model}", "--threads", "1"]):
            process = subprocess.Popen([*PREFIXQ, *role, *shared], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.terminate)
        yield stack.enter_context(started([*PREFIXQ, "api", *shared], "/v1/models/default", setup.folder / "log"))


def upload(client: httpx.Client, path: Path) -> Json:
    with path.open("rb") as content:
        response = client.post("/v1/files", files={"file": content}, data={"purpose": "batch"})
    return dict(response.raise_for_status().json())


def submit(client: httpx.Client, file: Json) -> Json:
    response = client.post("/v1/batches", json={"input_file_id": file["id"], "endpoint": CHAT})
    return dict(response.raise_for_status().json())


def wait_until(client: httpx.Client, batch: Json, condition: Callable[[Json], bool], poll_seconds: float) -> Json:
    """Return the batch once it meets the condition. Ends the benchmark if the batch ends without."""
    while not condition(batch):
        if batch["status"] in ENDED_BATCH:
            raise SystemExit(f"a batch has ended as {batch['status']}: {batch['errors']}")
        time.sleep(poll_seconds)
        batch = client.get(f"/v1/batches/{batch['id']}").json()
    return batch


def has_a_result(batch: Json) -> bool:
    return bool(batch["request_counts"]["completed"])


def is_completed(batch: Json) -> bool:
    return batch["status"] == "completed" and has_a_result(batch)


def whole_service(setup: Setup, tickets: Path, count: int) -> None:
    """Time one large batch, from the start of its upload to the end of its download."""
    database = wiped(setup.database_url)
    size_query = "SELECT pg_database_size(current_database())"
    with running_service(setup) as api:
        empty_bytes = scalar(database, size_query)
        start = time.monotonic()
        file = upload(api.client, tickets)
        batch = wait_until(api.client, submit(api.client, file), has_a_result, 0.5)
        first_seconds = time.monotonic() - start
        batch = wait_until(api.client, batch, is_completed, 0.5)
        with api.client.stream("GET", f"/v1/files/{batch['output_file_id']}/content") as response:
            results = sum(1 for _ in response.iter_lines())
        seconds = time.monotonic() - start
        megabytes = file["bytes"] / 1e6
        print(f"{megabytes:.0f} MB, {results:,} results in {seconds:.0f} s, the first after {first_seconds:.0f} s")
        print(f"the API's peak memory: {api.peak_bytes()[0] / 1e6:.0f} MB")
    job_bytes = (scalar(database, size_query) - empty_bytes) / count
    result_bytes = scalar(database, "SELECT avg(octet_length(response)) FROM jobs")
    print(f"database per job: {job_bytes:.0f} B, with a result of {result_bytes:.0f} B", flush=True)


def neighbour(setup: Setup) -> bool:
    """Time one tenant's one-line batches on an idle service, and then behind another's large batches.

    Some follow those at once, and some when their jobs have begun to run. Returns whether the target is met.
    """
    wiped(setup.database_url)
    write_questions(setup.folder / "large", LARGE_BATCH_LINES)
    write_questions(setup.folder / "small", 1)
    with running_service(setup) as api, tenant(setup, api, "busy") as busy, tenant(setup, api, "other") as other:
        large_file = upload(busy, setup.folder / "large")
        small_file = upload(other, setup.folder / "small")

        def probe() -> float:
            start = time.monotonic()
            wait_until(other, submit(other, small_file), is_completed, 0.05)
            return time.monotonic() - start

        probe()  # The worker may still be loading.
        idle = statistics.median(probe() for _ in range(PROBES))
        large_batches = [submit(busy, large_file) for _ in range(LARGE_BATCHES)]
        behind = [probe() for _ in range(PROBES)]
        wait_until(busy, large_batches[0], has_a_result, 0.5)
        behind += [probe() for _ in range(PROBES)]
    slowest = max(behind)
    print(
        f"a one-line batch takes {idle:.1f} s on an idle service. Behind another tenant's {LARGE_BATCHES} batches of "
        f"{LARGE_BATCH_LINES:,} lines, the median of {len(behind)} is {statistics.median(behind):.1f} s "
        f"and the slowest {slowest:.1f} s (target: at most {idle + MOST_DELAY_SECONDS:.1f} s)",
        flush=True,
    )
    return slowest <= idle + MOST_DELAY_SECONDS


@contextmanager
def tenant(setup: Setup, api: Server, name: str) -> Iterator[httpx.Client]:
    """Give a client with a new key of this tenant."""
    command = [*PREFIXQ, "keys", "create", "--tenant", name, "--json", "--database-url", setup.database_url]
    key = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["key"]
    with connect(str(api.client.base_url)) as client:
        client.headers["authorization"] = f"Bearer {key}"
        yield client


def queue_alone(url: str, model: models.ModelInfo, tickets: Path, count: int) -> bool:
    """One process prepares all jobs, then claims them and commits a result for each. Returns whether it was fast."""
    database = wiped(url)
    with database.write() as connection:
        model_pk = models.publish(connection, models.SERVICE, model)
        size = tickets.stat().st_size
        files.add(connection, tickets.name, None, scope=models.SERVICE, filename="", purpose="batch", bytes=size)
        batch = batches.create(connection, models.SERVICE, tickets.name)
        lease_pk = leases.take(connection, model_pk, 9999)
    dispatcher = Dispatcher(database, open_folder(str(tickets.parent)), models.SERVICE, None)
    start = time.monotonic()
    while dispatcher.advance_batches():
        pass
    preparing = count / (time.monotonic() - start)

    def claim_and_undo() -> None:
        with suppress(InterruptedError), database.write() as connection:
            claims.claim(connection, lease_pk, model_pk, CLAIM_JOBS, idle=True)
            raise InterruptedError

    def poll() -> None:
        with database.read() as connection:
            batches.get(connection, "default", batch.id)

    def report(queued: int) -> None:
        print(f"{queued:,} queued: a claim takes {_ms(claim_and_undo):.1f} ms, a status poll {_ms(poll):.2f} ms")

    report(count)
    _copy_jobs_nine_times(database, count)
    report(10 * count)

    running = _claim_and_commit(database, lease_pk, model_pk, count)
    in_all = 1 / (1 / preparing + 1 / running)
    print(
        f"jobs a second: {preparing:.0f} prepared, {running:.0f} claimed and committed, {in_all:.0f} in all "
        f"(target: at least {LEAST_JOBS_A_SECOND})"
    )
    return in_all >= LEAST_JOBS_A_SECOND


def _copy_jobs_nine_times(database: Database, count: int) -> None:
    columns = "batch_pk, url, model_pk, priority, status, crashes, created_at, options, sort_key, chunks, tail"
    copies = f"SELECT id || n, line + n * {count}, {columns} FROM jobs, generate_series(1, 9) n"
    with database.write() as connection:
        connection.execute(text(f"INSERT INTO jobs (id, line, {columns}) {copies}"))
        connection.execute(text("UPDATE batches SET total = 10 * total, prepared = 10 * prepared"))


def _claim_and_commit(database: Database, lease_pk: int, model_pk: int, count: int) -> float:
    """End about `count` jobs as a worker would. Returns the jobs a second."""
    start = time.monotonic()
    done = 0
    while done < count:
        with database.write() as connection:
            jobs = claims.claim(connection, lease_pk, model_pk, CLAIM_JOBS, idle=True).jobs
        for first in range(0, len(jobs), COMMIT_JOBS):
            results = {job.pk: DONE for job in jobs[first : first + COMMIT_JOBS]}
            with database.write() as connection:
                done += len(leases.commit(connection, lease_pk, results).job_pks)
    return done / (time.monotonic() - start)


def _ms(action: Callable[[], None]) -> float:
    return 1000 * statistics.median(timeit.repeat(action, number=1, repeat=31))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database-url", required=True)
    parser.add_argument("--broker-url", required=True)
    parser.add_argument("--model", type=Path, required=True, help="a very small .gguf file")
    parser.add_argument("--jobs", type=int, default=50_000, help="of the parts service and queue")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    refuse_unless_empty(arguments.database_url)
    _, model = describe(str(arguments.model), "default", None, 16)
    targets_met = []
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(arguments.database_url, arguments.broker_url, arguments.model, Path(folder))
        tickets = setup.folder / "tickets"
        if "service" in arguments.parts or "queue" in arguments.parts:
            write_tickets(tickets, Tokenizer(model.tokenizer), arguments.jobs)
        if "service" in arguments.parts:
            whole_service(setup, tickets, arguments.jobs)
        if "neighbour" in arguments.parts:
            targets_met.append(neighbour(setup))
        if "queue" in arguments.parts:
            targets_met.append(queue_alone(arguments.database_url, model, tickets, arguments.jobs))
    raise SystemExit(0 if all(targets_met) else 1)


if __name__ == "__main__":
    main()
