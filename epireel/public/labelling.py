"""`epireel.label`: choosing episodes is reading, and relabelling them is writing."""

from collections.abc import Iterable

from ..checks.kinds import parse_reason
from ..common.progress import Progress
from ..converters.writing.labels import label_change, label_episodes
from ..readers.filters import as_list
from ..schema.errors import UnknownKeyError, UsageError, suggest
from ..schema.storage import Location
from .stores import Store, selection_of


def label(
    store: Store | Location,
    *,
    episodes: str | Iterable[str] | None = None,
    task: str | None = None,
    outcome: str | None = None,
    bad: tuple[int, int] | None = None,
    reason: str | None = None,
    unmark: tuple[int, int] | None = None,
    dismiss: str | Iterable[str] = (),
) -> list[str]:
    """Set the task or outcome of episodes, or mark rows bad. No video is rewritten.

        epireel.label("store", episodes="*/episode_101500_*", outcome="failure", bad=(120, 150), reason="hand in view")

    A store that is open already does not see the change: open it again.

    Args:
        store: a path or URL, a Store or a selection.
        episodes: one or more globs of ids. By default, all of `store`.
        task: the new task.
        outcome: the new outcome.
        bad: (start, stop): mark the rows from start up to, but not including, stop. It needs a `reason`.
        reason: why. With `unmark`, only marks for this reason are taken back.
        unmark: (start, stop): take back your marks in these rows, and dismiss those of the checks for good. What the
            converter found stays.
        dismiss: checks that shall never report or mark these episodes again, each as "frozen" or "frozen:cam_high".

    Returns:
        The ids of the episodes that changed.

    Raises:
        UsageError: an argument is wrong, no episode matches, or the rows are not in one. Nothing is changed then.
        StoreError: the store cannot be read or written.
    """
    dismissed = [parse_reason(text) for text in as_list(dismiss)]
    change = label_change(task, outcome, bad, reason, unmark, dismissed)
    chosen = selection_of(store).select(None, episodes, (), {})
    if not len(chosen):
        raise UsageError("No episode matches, so nothing was labelled.")
    for _, key in dismissed:
        if key is not None and not any(key in data.keys for data in chosen):
            raise UnknownKeyError(f"No chosen episode has {key!r}. {suggest(key, chosen.episode(0).keys)}")
    changed = label_episodes(chosen.storage, chosen.catalog["id"].to_pylist(), change, Progress())
    if unmark is not None and not changed:
        raise UsageError(f"No mark lies in {unmark[0]}:{unmark[1]}. What the converter found cannot be taken back.")
    return changed
