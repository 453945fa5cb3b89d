import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData, create_engine, select, text

from prefixq.store import failures, models
from prefixq.store.database import Database, StoreError, default_url, migrations_folder
from prefixq.store.schema import batches, jobs, metadata
from tests.support.processes import PREFIXQ

FIXTURES = Path(__file__).parents[1] / "fixtures"
POSTGRES_SCHEMA = [
    "SELECT table_name, column_name, data_type, is_nullable, column_default FROM information_schema.columns"
    " WHERE table_schema = 'public'",
    "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'",
    "SELECT conname, pg_get_constraintdef(oid) FROM pg_constraint WHERE connamespace = 'public'::regnamespace",
]


def schema(connection):
    """Each table's and index's clauses, in any order. Unlike Alembic's comparison, this sees checks and conditions."""
    if connection.dialect.name == "postgresql":
        return {row for query in POSTGRES_SCHEMA for row in connection.execute(text(query)) if "alembic" not in row[0]}
    rows = connection.execute(text("SELECT name, sql FROM sqlite_master WHERE sql NOT LIKE '%alembic%'"))
    return {name: {clause.strip(" \t,") for clause in re.split(r"\n|, (?=\w+ [A-Z]{4})", sql)} for name, sql in rows}


def test_the_migrations_build_the_schema_that_the_code_expects(database, request):
    database.migrate()
    fresh = request.getfixturevalue("postgres").new_database() if "postgres" in database.url else "sqlite://"
    with database.read() as migrated, create_engine(fresh).connect() as declared:
        metadata.create_all(declared)
        assert schema(migrated) == schema(declared)


@pytest.mark.parametrize("empty_database", ["postgres"], indirect=True)
@pytest.mark.parametrize("release", sorted(FIXTURES.iterdir()), ids=lambda folder: folder.name)
def test_a_releases_rows_are_migrated_whole_on_postgres(empty_database, release, tmp_path):
    shutil.copytree(release / "data", tmp_path / "data")
    released = MetaData()
    with create_engine(default_url(tmp_path / "data")).connect() as source:
        released.reflect(source)
        rows = {table: source.execute(table.select()).mappings().all() for table in released.sorted_tables}
    (version,) = rows.pop(released.tables["alembic_version"])
    with empty_database.write() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(migrations_folder()))
        command.upgrade(config, version["version_num"])
        connection.execute(text("DELETE FROM installation"))
        for table, stored in rows.items():
            if stored:
                connection.execute(table.insert(), stored)

    empty_database.migrate()
    with empty_database.read() as connection:
        for table, stored in rows.items():
            kept = connection.execute(table.select())
            assert Counter(map(tuple, kept)) == Counter(tuple(row.values()) for row in stored)
        assert set(connection.scalars(select(batches.c.reused_answers))) == {0}


def test_failures_from_before_they_were_counted_are_grouped_by_their_code(empty_database):
    with empty_database.write() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(migrations_folder()))
        command.upgrade(config, "0006")
        model_pk = models.publish(connection, "", models.ModelInfo("m", "f", 64, 16, {}))
        batch = {"id": "batch_1", "scope": "", "status": "completed", "input_file_id": "", "created_at": 0}
        counts = {"total": 1200, "prepared": 1200, "completed": 100, "failed": 1100}
        batch_pk = connection.scalar(batches.insert().values(batch | counts).returning(batches.c.pk))
        errors = [None] * 100 + [{"code": "rare", "message": "\0"}] * 50 + [{"code": "common", "message": "m"}] * 1050
        job = {"batch_pk": batch_pk, "model_pk": model_pk, "url": "", "status": "failed", "created_at": 0}
        lines = [
            {"id": str(at), "line": at, "custom_id": f"row{at}", "error": error} for at, error in enumerate(errors, 1)
        ]
        connection.execute(jobs.insert(), [job | each for each in lines])

    empty_database.migrate()
    with empty_database.read() as connection:
        causes = failures.commonest_first(connection.scalar(select(batches.c.failure_causes)))
    assert causes == [
        failures.Cause("common", None, 1050, "m", "row151"),
        failures.Cause("rare", None, 50, "\0", "row101"),
    ]


def test_a_schema_from_a_later_version_is_refused(database):
    with database.write() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    for opening in (database.migrate, database.check_schema):
        with pytest.raises(StoreError, match="upgrade"):
            opening()


def test_an_empty_database_is_refused_until_it_is_migrated_even_by_several_at_once(empty_database):
    with pytest.raises(StoreError, match="prefixq migrate"):
        empty_database.check_schema()
    migrate = [PREFIXQ, "migrate", "--database-url", empty_database.url, "--threads", "1", "--no-cache"]
    assert [process.wait() for process in [subprocess.Popen(migrate) for _ in range(2)]] == [0, 0]
    empty_database.check_schema()


def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    (tmp_path / "prefixq.db").write_text("my notes" * 100)
    with pytest.raises(StoreError, match="not a database"):
        Database(default_url(tmp_path)).migrate()
    assert (tmp_path / "prefixq.db").read_text() == "my notes" * 100


@pytest.mark.parametrize("column", ["tail", "body"])
def test_a_large_value_is_committed_and_its_connection_keeps_no_copy(queue, column):
    queue.add_batch([[1]])
    value = b"x" * (5 << 20) if column == "tail" else "x" * (5 << 20)
    with queue.database.write() as connection:
        connection.execute(jobs.update().values({column: value}))
        assert connection.connection.is_detached
    assert queue.column(column) == [value]
