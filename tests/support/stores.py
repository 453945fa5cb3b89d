"""A real checkpoint store in a folder, and engines that come and go beside it."""

import random

from sqlalchemy import update

from prefixq.store.database import Database, default_url
from prefixq.store.schema import checkpoint_parts
from prefixq_engine.weights.fingerprint import fingerprint
from prefixq_worker.inference.checkpoint_store import CheckpointSettings, CheckpointStore, whole_checkpoints
from tests.support.engines import assert_no_leak, assert_same_answer, complete, computed, load, poison, request
from tests.support.tiny_models import VOCABULARY


def text(seed, length):
    return random.Random(seed).choices(range(9, VOCABULARY), k=length)


def with_endings(prefix, *seeds, **options):
    return [request(seed, [*prefix, 9 + seed, *text(seed, 19)], **options) for seed in seeds]


class Site:
    def __init__(self, model, folder, url=None, **settings):
        self.model, self.folder = model, folder
        self.database = Database(default_url(folder))
        self.database.migrate()
        self.settings = CheckpointSettings(url or str(folder / "checkpoints"), **settings)
        self.store = CheckpointStore(self.database, self.settings)

    def restart(self, inexact=False, **options):
        self.engine = load(self.model, **options)
        poison(self.engine)
        return self.connect(inexact)

    def connect(self, inexact=False):
        self.store = CheckpointStore(self.database, self.settings)
        identity = fingerprint([self.model], self.folder)
        self.engine.use_store(self.store, identity, self.settings.least_tokens, inexact=inexact)
        return self

    def run(self, requests, check=False):
        """Returns the prompt tokens computed."""
        self.answers = complete(self.engine, requests)
        self.engine.flush()
        assert_no_leak(self.engine.cache)
        if check:
            for answer, cold in zip(self.answers, complete(load(self.model, reuse=False), requests), strict=True):
                assert_same_answer(answer, cold)
        return sum(map(computed, requests, self.answers))

    def counted(self, direction, outcome):
        return self.engine.checkpoints.stats.outcomes[direction, outcome]

    def lengths(self):
        return sorted(chain[0].stop for chain in whole_checkpoints(self.store.rows()))

    def files(self):
        return sorted((self.folder / "checkpoints").rglob("*.safetensors"))

    def wait(self, seconds):
        with self.database.write() as connection:
            connection.execute(update(checkpoint_parts).values(used_at=checkpoint_parts.c.used_at - seconds))
