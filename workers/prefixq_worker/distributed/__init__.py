"""The service as separate processes: Celery tells each where the database has work for it."""
