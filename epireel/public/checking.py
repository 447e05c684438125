"""`epireel.check`: faults and lags, measured in the data."""

from collections.abc import Iterable, Mapping

from epireel.checks import marks
from epireel.checks.limits import Limits
from epireel.checks.run import run_checks
from epireel.checks.summary import CheckSummary
from epireel.common.progress import Progress
from epireel.converters.pipeline.executors.choice import executor_named
from epireel.readers.episode import Episode
from epireel.readers.store import Store, as_store
from epireel.schema.errors import UsageError
from epireel.schema.storage import Location


def check(
    store: Store | Episode | Location,
    *,
    episodes: str | Iterable[str] | None = None,
    by: str | None = None,
    limits: Mapping[str, float] | None = None,
    mark: bool = False,
    trim_idle: bool = False,
    workers: int | None = None,
    executor: str = "processes",
    ray_address: str | None = None,
    progress: bool = True,
) -> CheckSummary:
    """Look at the pictures, values and times of episodes for faults, and measure how far each stream lags.

        summary = epireel.check(store.select(source="react"))
        summary.findings, summary.lags

    It decodes each episode once, and remembers what it saw in the user's cache folder. Without `mark` or `trim_idle`
    it writes nothing to the store. With them, a store that is open already must be opened again.

    Args:
        store: a path or URL, a Store, a selection or an episode.
        episodes: one or more globs of ids. By default, all of `store`.
        by: the catalog column over whose values lags are pooled. By default, a source and a date or a folder.
        limits: other limits than the usual, such as {"black": 20}. `epireel check --help` lists them.
        mark: make the findings that spoil rows the checks' part of the mask, in place of what that was.
        trim_idle: likewise for the idle rows at each end.
        workers: how many episodes at once. By default, as many as there are cores.
        executor: "processes" on this machine, or "ray".
        ray_address: the Ray cluster. By default, Ray's own.
        progress: show a bar on stderr.

    Returns:
        A CheckSummary, with Arrow tables of findings and lags. An episode that cannot be read is in its `failed`.

    Raises:
        UsageError: an argument is wrong, or no episode matches.
        StoreError: the store cannot be reached or written.
    """
    shown, chosen = Progress(progress), as_store(store).select(episodes=episodes)
    execute = executor_named(executor, workers, ray_address)
    if not len(chosen):
        raise UsageError("No episode matches, so nothing was checked.")
    summary = run_checks(chosen, Limits.of(limits), by, execute, shown)
    if mark or trim_idle:
        summary.marked = marks.mark(chosen, summary.findings.to_pylist(), summary.failed, mark, trim_idle, shown)
        summary.findings = marks.with_masks_as_they_are(summary.findings, chosen)
    return summary
