"""Recordings in different folders that would get one id. Their ids get as many parent folders as tell them apart."""

import json
from collections import Counter, defaultdict
from contextlib import suppress

from epireel.converters.pipeline import fingerprint
from epireel.converters.pipeline.discovery import Claim
from epireel.converters.pipeline.fetching import on_disk
from epireel.converters.writing.options import Options
from epireel.converters.writing.transaction import Transaction
from epireel.schema import layout
from epireel.schema.errors import EpireelError
from epireel.schema.snapshot import read_removal


def with_unique_ids(claims: list[Claim], writing: Transaction, options: Options, failed: dict[str, str]) -> list[Claim]:
    """An episode keeps the id that the store knows it by, whichever folder SRC names. `failed` gets those left over."""
    folders: dict[tuple[str, str], list[Claim]] = defaultdict(list)
    for claim in claims:
        folders[claim.id.rpartition("/")[0], claim.origin.parent.key].append(claim)
    choices = {folder: own[0].possible_parents() for folder, own in folders.items()}
    uses = Counter(
        claim.id_with(parents) for folder, own in folders.items() for claim in own for parents in choices[folder]
    )
    rivals = defaultdict(list)
    for folder, own in folders.items():
        if any(uses[claim.id] > 1 for claim in own):
            rivals[folder[0]].append(choices[folder])

    def stored_parents(claim: Claim, possible: list[str]) -> str | None:
        """An id that several could have belongs to the recording that it was made from."""
        for parents in reversed(possible):
            episode_id = claim.id_with(parents)
            if _is_known(writing, episode_id) and (
                uses[episode_id] == 1 or _made_it(claim, episode_id, writing, options)
            ):
                return parents
        return None

    by_id, new = defaultdict(list), []
    for folder, own in folders.items():
        possible = choices[folder]
        known = [stored_parents(claim, possible) for claim in own]
        # New episodes go with their folder's others, if those have parents.
        usual = max(filter(None, known), key=len, default="")
        if not usual and any(uses[claim.id] > 1 for claim in own):
            usual = possible[: _depth_that_parts(rivals[folder[0]]) + 1][-1]
        for claim, parents in zip(own, known, strict=True):
            # A namesake that is no longer under SRC may have the plain id.
            if parents is None or (usual and not parents and not _made_it(claim, claim.id, writing, options)):
                new.append((claim, usual))
            else:
                by_id[claim.id_with(parents)].append(claim.under(parents))
    # If none of them is known as the episode that was removed, any may be.
    unowned = {claim.id for claim, _ in new if claim.id not in by_id and _removal_path(writing, claim.id)}
    for claim, parents in new:
        by_id[claim.id if claim.id in unowned else claim.id_with(parents)].append(claim.under(parents))
    for episode_id, sharing in by_id.items():
        if len(sharing) > 1:
            failed[episode_id] = (
                f"{' and '.join(str(each.origin) for each in sharing)} would get this one id, so none was converted. "
                "Convert them in separate runs, with an --id-prefix."
            )
    order = {(claim.origin.key, claim.source): number for number, claim in enumerate(claims)}
    unique = [sharing[0] for sharing in by_id.values() if len(sharing) == 1]
    return sorted(unique, key=lambda claim: order[claim.origin.key, claim.source])


def _depth_that_parts(choices: list[list[str]]) -> int:
    """How many parents it takes to tell these folders apart."""
    distinct = [len({each[: depth + 1][-1] for each in choices}) for depth in range(max(map(len, choices)))]
    return distinct.index(max(distinct))


def _removal_path(writing: Transaction, episode_id: str) -> str | None:
    return writing.before.removed.get(layout.record_key(episode_id)) if writing.before.removed else None


def _is_known(writing: Transaction, episode_id: str) -> bool:
    return writing.holds(episode_id) or _removal_path(writing, episode_id) is not None


def _made_it(claim: Claim, episode_id: str, writing: Transaction, options: Options) -> bool:
    """Whether the episode that has this id, or had it, was made from this recording."""
    with suppress(EpireelError):
        if path := _removal_path(writing, episode_id):
            removal = read_removal(writing.storage, path)
            stamp, content = removal.stamp, removal.lineage[0]
        else:
            stamp, content, then, place = (
                writing.stored(episode_id, name) for name in ("stamp", "fingerprint", "options", "path_under_src")
            )
            options = Options.from_recorded(json.loads(then))
            # Where it lay counts only if that names a folder which the id lacks. It may have changed since.
            if place and place.count("/") >= episode_id.removeprefix(claim.prefix).count("/"):
                lies_there = f"/{claim.origin.key}".endswith(f"/{place}")
                if lies_there or place == claim.source_path:
                    return True
        recording = claim.prepare(options.of_sources)
        if stamp in (fingerprint.stamp(view, options) for view in fingerprint.views_of(recording)):
            return True
        with on_disk(recording) as (_, sums):
            return fingerprint.view_that_made(content, recording, options, sums) is not None
    return False
