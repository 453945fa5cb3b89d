from tests.store.conftest import database, empty_database, postgres_url, queue

__all__ = ["database", "empty_database", "postgres_url", "queue"]
