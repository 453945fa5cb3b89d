"""A lease through an outage of a real Postgres. The test moves the lease's expiry in place of waiting."""

from contextlib import closing, contextmanager

import psycopg
import pytest
from sqlalchemy import make_url, select, update

from prefixq.store import leases, overview, schema
from prefixq.store.database import Database
from prefixq.store.folder import open_folder
from prefixq_worker.dispatch.dispatcher import Dispatcher
from prefixq_worker.inference.lease import Lease
from tests.support.queues import Queue

LEASE_SECONDS = 60


@contextmanager
def away(postgres, database):
    """End the database's connections, and refuse new ones."""
    name = make_url(database.url).database
    with psycopg.connect(postgres.url(), autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        admin.execute("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = %s", [name])
        yield
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")


@pytest.mark.parametrize(("outage_seconds", "status"), [(LEASE_SECONDS / 2, "running"), (LEASE_SECONDS * 2, "queued")])
def test_an_outage_blames_no_job_and_half_a_lease_of_it_costs_nothing(postgres, tmp_path, outage_seconds, status):
    with closing(Database(postgres.new_database(), LEASE_SECONDS)) as database:
        database.migrate()
        queue = Queue(database)
        queue.add_batch([[5, 6], [5, 7]])
        lease = Lease(database, queue.model_pk, LEASE_SECONDS)
        queue.claim(lease.pk)
        queue.do(overview.note_sweep)

        # At worst, the outage begins just before a renewal is due.
        until_renewal = lease.renew()
        with away(postgres, database):
            assert [lease.renew() for _ in range(3)] == [1, 1, 1]
        passed = until_renewal + outage_seconds + 1
        queue.execute(update(schema.leases).values(expires_at=schema.leases.c.expires_at - passed))
        queue.execute(update(schema.installation).values(swept_at=schema.installation.c.swept_at - outage_seconds))
        Dispatcher(database, open_folder(str(tmp_path)), "", None).sweep()
        lease.renew()

        assert lease.expired == (status == "queued")
        assert queue.do(leases.of_scope, "") == ([] if lease.expired else [lease.pk])
        assert (queue.column("status"), queue.column("crashes")) == ([status] * 2, [0, 0])
        assert queue.do(lambda connection: connection.scalar(select(schema.totals.c.lost_leases))) == 0
