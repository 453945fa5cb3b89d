"""The dispatcher and the inference worker, and the two ways to run them: embedded, and distributed through Celery."""
