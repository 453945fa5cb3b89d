"""Real dispatchers on a real database and folder, which a test moves on one slice at a time."""

from sqlalchemy import select, update

from prefixq.store import batches, files, jobs, leases, models, schema
from prefixq.store.folder import open_folder
from prefixq.store.idempotency import Idempotency
from prefixq.store.results import Result
from prefixq_worker.dispatch.dispatcher import Dispatcher
from tests.support.processes import COMPLETIONS, jsonl, line, parse_jsonl
from tests.support.tiny_models import tokenizer_metadata


class Site:
    def __init__(self, queue, path):
        self.queue = queue
        self.path = path
        self.folder = open_folder(str(path))
        queue.model_pk = queue.do(models.publish, "", models.ModelInfo("default", "g", 4096, 16, tokenizer_metadata()))
        self.dispatchers = []
        self.restart()

    def restart(self):
        """Make another dispatcher the one that `settle` uses."""
        self.dispatcher = Dispatcher(self.queue.database, self.folder, "", None)
        self.dispatchers.append(self.dispatcher)
        return self.dispatcher

    def submit(self, name, content, tenant="default", **columns):
        """Takes a file's bytes or its number of lines. Returns a function that reads the batch's row."""
        if isinstance(content, int):
            content = jsonl([line(f"{name}-{number}", [5]) for number in range(content)])
        (self.path / name).write_bytes(content)
        with self.queue.database.write() as connection:
            files.add(connection, name, None, scope="", filename="", purpose="batch", bytes=len(content))
            batch = batches.create(connection, "", name, tenant=tenant, **columns)
        return lambda: self.read(batches.by_key, batch.pk)

    def post(self, prompt, tenant="default", priority=0):
        """Submit a single job. Returns a function that reads its row."""
        values = {"model_pk": self.queue.model_pk, "url": COMPLETIONS, "body": {"prompt": prompt}, "priority": priority}
        job = self.queue.do(jobs.receive, tenant, Idempotency.of(tenant, None, {}), lambda *_: None, **values)
        columns = schema.jobs.c["id", "status", "error", "crashes"]
        return lambda: self.read(lambda connection: connection.execute(select(*columns).filter_by(pk=job.pk)).one())

    def read(self, function, *arguments):
        with self.queue.database.read() as connection:
            return function(connection, *arguments)

    def settle(self):
        """Run the dispatcher, and any that replaces it meanwhile, until nothing is due."""
        while True:
            dispatcher = self.dispatcher
            if not (dispatcher.advance_batches() or dispatcher.prepare_jobs()) and dispatcher is self.dispatcher:
                return

    def slices_until(self, condition):
        """Advance batches until the condition holds. Returns how many slices that took."""
        slices = 0
        while not condition():
            assert self.dispatcher.advance_batches(), "nothing is due"
            slices += 1
        return slices

    def answer(self, count, text="ok"):
        """Complete about so many queued jobs, as a worker would. Returns how many."""
        lease = self.queue.lease()
        claimed = self.queue.claim(lease, count)
        self.queue.do(leases.commit, lease, {job.pk: Result("completed", 200, {"text": text}) for job in claimed})
        self.queue.do(leases.revoke, lease, crashed=False)
        return len(claimed)

    def cancel(self, batch):
        self.queue.do(batches.cancel, batch().tenant, batch().id)

    def expire(self, batch):
        self.set(batch, expires_at=1.0)

    def set(self, batch, **columns):
        self.queue.execute(update(schema.batches).filter_by(pk=batch().pk).values(columns))

    def lines(self, file_id):
        return parse_jsonl((self.path / file_id).read_text())
