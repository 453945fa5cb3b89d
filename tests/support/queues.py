"""One model's queue in a real database, filled without an API or a dispatcher."""

import numpy as np
from sqlalchemy import select

from prefixq.protocol.batch_file import Line
from prefixq.store import batches, claims, jobs, leases, models, prompts, schema
from tests.support.processes import COMPLETIONS


class Queue:
    def __init__(self, database):
        self.database = database
        self.model_pk = self.do(models.publish, "", models.ModelInfo("m", "f", 4096, 16, {}))

    def do(self, function, *arguments, **options):
        """Call a function of the store in a transaction of its own."""
        with self.database.write() as connection:
            return function(connection, *arguments, **options)

    def execute(self, statement):
        self.do(lambda connection: connection.execute(statement))

    def add_batch(self, token_lists, tenant="default", **options):
        batch = self.do(batches.create, "", "file-x", tenant=tenant, model_pk=self.model_pk, total=len(token_lists))
        packed = [prompts.pack(np.array(tokens, "<i4").tobytes(), tenant, in_batch=True) for tokens in token_lists]
        self.do(batches.count_prepared, batch.pk, 0, len(packed))
        lines = [
            (Line(number, str(number), COMPLETIONS, None), jobs.Prepared(prompt, options))
            for number, prompt in enumerate(packed, 1)
        ]
        self.do(jobs.add_lines, batch, lines, held=True)
        self.do(jobs.release, batch.pk)
        return batch

    def lease(self, seconds=60):
        return self.do(leases.take, self.model_pk, seconds)

    def claim(self, lease, size=100, idle=True):
        return self.do(claims.claim, lease, self.model_pk, size, idle=idle).jobs

    def column(self, name):
        """Return that column of every job, oldest first."""
        with self.database.read() as connection:
            return connection.scalars(select(schema.jobs.c[name]).order_by(schema.jobs.c.pk)).all()
