"""Measures what queries cost, in a unit that does not depend on the machine."""

from sqlalchemy import event

READ_ROWS = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
    WHERE relname ~ '(^|_)(batches|jobs|files)($|_)' AND relnamespace = 'public'::regnamespace
"""


def database_work(database, action):
    """Count the steps of SQLite's virtual machine, or the rows and index entries that Postgres reads for batches."""
    work = 0

    def add(count=1):
        nonlocal work
        work += count

    def measure(connection, cursor, statement, parameters, *_):
        driver = cursor.connection
        if connection.dialect.name == "sqlite":
            driver.set_progress_handler(add, 1)
        elif "batches" in statement or (statement.startswith("SELECT") and "jobs" in statement):
            with driver.transaction(force_rollback=True):
                before = driver.execute(READ_ROWS).fetchone()[0]
                driver.execute(statement, parameters)
                add(driver.execute(READ_ROWS).fetchone()[0] - before)

    with database.read() as connection:
        engine = connection.engine
    event.listen(engine, "before_cursor_execute", measure)
    action()
    event.remove(engine, "before_cursor_execute", measure)
    if engine.dialect.name == "sqlite":
        engine.dispose()  # Or its connections would go on counting.
    return work
