from tests.support.site_fixtures import queue, shared_database, site  # noqa: F401
