"""Deleting episodes for good."""

import time
from collections.abc import Mapping
from contextlib import suppress

from ...common.progress import Progress
from ...schema import FORMAT_VERSION
from ...schema.errors import StoreError, UsageError
from ...schema.record import Removal
from ...schema.record_file import REMOVED
from ...schema.snapshot import read_record
from ...schema.storage import Storage
from .transaction import transaction


def remove_episodes(storage: Storage, records: Mapping[str, str], progress: Progress) -> None:
    """`records` are the paths of those that the user chose by, for each id."""
    with transaction(storage, progress) as writing:
        for episode_id, seen in records.items():
            if not writing.holds(episode_id) or writing.stored(episode_id, "record") != seen:
                raise UsageError(f"{episode_id} has changed since it was chosen, so nothing was removed. Choose again.")
        now = time.time_ns()
        for episode_id, seen in records.items():
            lineage = [writing.stored(episode_id, "fingerprint")]
            with suppress(StoreError):  # a damaged episode can be removed too
                lineage = read_record(storage, seen)[0].lineage
            stamp = writing.stored(episode_id, "stamp")
            writing.remove(
                Removal(
                    format_version=FORMAT_VERSION,
                    requires=[REMOVED],
                    id=episode_id,
                    at=now,
                    stamp=stamp,
                    lineage=lineage,
                )
            )
