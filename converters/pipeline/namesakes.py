"""Recordings in different folders that would get one id. Their ids get as many parent folders as tell them apart."""

import json
from collections import Counter, defaultdict
from contextlib import suppress

from ...schema import layout
from ...schema.errors import EpireelError
from ...schema.snapshot import read_removal
from ..writing.options import Options
from ..writing.transaction import Transaction
from . import fingerprint
from .discovery import Claim
from .fetching import on_disk


def with_unique_ids(claims: list[Claim], writing: Transaction, options: Options, failed: dict[str, str]) -> list[Claim]:
    """An episode keeps the id that the store knows it by, whichever folder SRC names. `failed` gets those left over."""
    uses = Counter(claim.id for claim in claims)
    folders: dict[str, dict[str, Claim]] = defaultdict(dict)
    for claim in claims:
        if uses[claim.id] > 1:
            folders[claim.id.rpartition("/")[0]][claim.origin.parent.key] = claim
    depths = {name: _depth_that_parts(list(each.values())) for name, each in folders.items()}

    def named(claim: Claim) -> Claim:
        longer = claim.with_parents()
        if known := next((each for each in reversed(longer) if _is_known(writing, each.id)), None):
            return known
        name = claim.id.rpartition("/")[0]
        if claim.origin.parent.key not in folders.get(name, {}) or not longer:
            return claim
        if _is_known(writing, claim.id) and (uses[claim.id] == 1 or _made_it(claim, writing, options)):
            return claim
        return longer[min(depths[name], len(longer)) - 1]

    renamed = [named(claim) for claim in claims]
    taken = {claim.id for claim in renamed}
    by_id = defaultdict(list)
    for claim, new in zip(claims, renamed, strict=True):
        # If none of them is known as the episode that was removed, any may be.
        may_be_removed = claim.id not in taken and uses[claim.id] > 1 and _removal_path(writing, claim.id)
        by_id[claim.id if may_be_removed and not _is_known(writing, new.id) else new.id].append(new)
    for episode_id, sharing in by_id.items():
        if len(sharing) > 1:
            failed[episode_id] = (
                f"{' and '.join(str(each.origin) for each in sharing)} would get this one id, so none was converted. "
                "Convert them in separate runs, with an --id-prefix."
            )
    return [sharing[0] for sharing in by_id.values() if len(sharing) == 1]


def _depth_that_parts(claims: list[Claim]) -> int:
    """One claim stands for each folder, so that all of a dataset's episodes get the same parents."""
    choices = [[each.parents for each in claim.with_parents()] or [""] for claim in claims]
    deepest = max(map(len, choices))
    distinct = [len({each[:depth][-1] for each in choices}) for depth in range(1, deepest + 1)]
    return distinct.index(max(distinct)) + 1


def _removal_path(writing: Transaction, episode_id: str) -> str | None:
    return writing.before.removed.get(layout.record_key(episode_id)) if writing.before.removed else None


def _is_known(writing: Transaction, episode_id: str) -> bool:
    return writing.holds(episode_id) or _removal_path(writing, episode_id) is not None


def _made_it(claim: Claim, writing: Transaction, options: Options) -> bool:
    """Whether the episode that has its plain id, or had it, was made from this recording."""
    with suppress(EpireelError):
        if path := _removal_path(writing, claim.id):
            removal = read_removal(writing.storage, path)
            stamp, content = removal.stamp, removal.lineage[0]
        else:
            stamp, content, then, place = (
                writing.stored(claim.id, name) for name in ("stamp", "fingerprint", "options", "path_under_src")
            )
            options = Options.from_recorded(json.loads(then))
            # Where it lay counts only if that names a folder which the id lacks. It may have changed since.
            if place and place.count("/") >= claim.id.removeprefix(claim.prefix).count("/"):
                parents = place.split("/")
                if claim.origin.key.split("/")[-len(parents) :] == parents:
                    return True
        recording = claim.prepare(options.of_sources)
        if stamp in (fingerprint.stamp(view, options) for view in fingerprint.views_of(recording)):
            return True
        with on_disk(recording) as (_, sums):
            return fingerprint.view_that_made(content, recording, options, sums) is not None
    return False
