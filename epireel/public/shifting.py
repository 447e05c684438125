"""`epireel.shift`: removing a lag, or putting it back."""

from collections.abc import Iterable

from epireel.common.progress import Progress
from epireel.converters.writing.labels import label_text
from epireel.converters.writing.shifting import ShiftSummary, shift_episodes
from epireel.readers.episode import Episode
from epireel.readers.filters import as_list
from epireel.readers.store import Store, as_store
from epireel.schema import limits
from epireel.schema.errors import UsageError, whole_number
from epireel.schema.storage import Location


def shift(
    store: Store | Episode | Location,
    keys: str | Iterable[str],
    frames: int | None = None,
    *,
    total: int | None = None,
    reason: str | None = None,
    episodes: str | Iterable[str] | None = None,
    progress: bool = True,
) -> ShiftSummary:
    """Move streams against the rest of their episodes: row i then shows what row i + `frames` did.

        epireel.shift("store", ["tactile_left", "tactile_right"], 15, reason="measured by epireel check")

    Nothing is encoded again, and nothing is lost. The columns that derive from a stream move with it, and so do the
    bad rows that the converter or the checks found in it. Your marks stay, and follow their frames too. Rows with
    nothing to show are marked bad. A store that is open already must be opened again.

    Args:
        store: a path or URL, a Store, a selection or an episode.
        keys: streams, or numeric columns of the source's own.
        frames: how much further to shift them. It is the lag that `check` reports. Its negative takes it back exactly.
        total: in place of `frames`, how far they shall be from the conversion. 0 takes every shift back.
        reason: why, for the record.
        episodes: one or more globs of ids. By default, all of `store`.
        progress: show a bar on stderr.

    Returns:
        A ShiftSummary, which says what moved and what did not.

    Raises:
        UsageError: an argument is wrong, or an episode lacks a key or is too short. Nothing is changed then.
        StoreError: the store cannot be read or written.
    """
    if (frames is None) == (total is None):
        raise UsageError("Say how far, with either frames or total.")
    amount = whole_number("frames" if total is None else "total", frames if total is None else total, -limits.ROWS)
    names = list(dict.fromkeys(as_list(keys)))
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"Name the streams to shift, not {keys!r}.")
    why, chosen = (
        label_text("reason", reason) or "no reason was given",
        as_store(store).select(episodes=episodes),
    )
    if not len(chosen):
        raise UsageError("No episode matches, so nothing was shifted.")
    ids = chosen.catalog["id"].to_pylist()
    return shift_episodes(chosen.storage, ids, names, amount, total is not None, why, Progress(progress))
