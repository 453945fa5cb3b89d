"""The sweep task: take jobs back from silent workers, and delete files that are due."""

import logging

from prefixq.store import files, leases
from prefixq.store.database import Database
from prefixq.store.folder import Folder

log = logging.getLogger(__name__)


def sweep(database: Database, contents: Folder, scope: str) -> None:
    with database.read() as connection:
        expired, purgeable = leases.expired(connection, scope), files.purgeable(connection, scope)
    for lease_pk in expired:
        log.warning("a worker's lease has expired; its jobs are queued again")
        with database.write() as connection:
            leases.revoke(connection, lease_pk, crashed=True)
    for file_id in purgeable:
        contents.delete(file_id)
    if purgeable:
        with database.write() as connection:
            files.mark_purged(connection, purgeable)
