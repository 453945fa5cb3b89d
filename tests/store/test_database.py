import re

import pytest
from sqlalchemy import create_engine, text

from prefixq.store.database import Database, StoreError, default_url
from prefixq.store.tables import metadata


def schema(connection):
    """Each table's and index's clauses, in any order. Unlike Alembic's comparison, this sees checks and conditions."""
    rows = connection.execute(text("SELECT name, sql FROM sqlite_master WHERE sql NOT LIKE '%alembic%'"))
    return {name: {clause.strip(" \t,") for clause in re.split(r"\n|, (?=\w+ [A-Z]{4})", sql)} for name, sql in rows}


def test_the_migrations_build_the_schema_that_the_code_expects(database):
    database.migrate()
    with database.read() as migrated, create_engine("sqlite://").connect() as declared:
        metadata.create_all(declared)
        assert schema(migrated) == schema(declared)


def test_a_schema_from_a_later_version_is_refused(database):
    with database.write() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(StoreError, match="upgrade"):
        database.migrate()


def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    (tmp_path / "prefixq.db").write_text("my notes" * 100)
    with pytest.raises(StoreError, match="not a database"):
        Database(default_url(tmp_path)).migrate()
    assert (tmp_path / "prefixq.db").read_text() == "my notes" * 100
