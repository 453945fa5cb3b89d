"""A worker's two threads, taken round by round in one thread."""

from prefixq.store import models
from prefixq.store.answers import AnswerLimits
from prefixq_worker.inference.database_thread import DatabaseThread
from prefixq_worker.inference.metrics import WorkerMetrics
from prefixq_worker.inference.worker import Worker, answer_reuse


class Pipeline:
    def __init__(self, queue, engine, lease_seconds=60, **answer_limits):
        self.queue = queue
        self.engine = engine
        self.metrics = WorkerMetrics("m", engine)
        model = queue.do(models.get, queue.model_pk)
        reuse = answer_reuse(engine, model, AnswerLimits(**answer_limits))
        self.database = DatabaseThread(
            queue.database, queue.model_pk, lease_seconds, self.metrics.results, reuse, lambda: None
        )
        self.worker = Worker(engine, model, self.database, self.metrics, stall_seconds=600, poll_seconds=0)
        self.engine_round()
        self.database_round()  # The engine's next round learns of the lease, and polls.
        self.engine_round()

    def engine_round(self, count=1):
        for _ in range(count):
            self.worker.advance(0)

    def database_round(self):
        self.database.advance(0)

    def rounds(self, count=1):
        for _ in range(count):
            self.database_round()
            self.engine_round()

    def finish(self):
        for _ in range(1000):
            self.rounds()
            if None not in self.queue.column("finished_at"):
                return
        raise AssertionError(f"the jobs never end: {self.queue.column('status')}")

    def counter(self, name):
        samples = [sample for family in self.metrics.collect() for sample in family.samples]
        return sum(sample.value for sample in samples if sample.name == f"prefixq_{name}_tokens_total")
