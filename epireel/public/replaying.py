"""`epireel.replay`."""

import numbers
import os
from collections.abc import Mapping
from pathlib import Path

from ..common.progress import Progress
from ..common.text import printable
from ..readers.replay import DEFAULT_STRIDE, DEFAULT_TIMEOUT_S, DEFAULT_URI
from ..readers.replay.check import check_report
from ..readers.replay.connection import public_address
from ..readers.replay.plan import Choices, describe_plan, plan_episodes
from ..readers.replay.run import send_all
from ..readers.replay.summary import ReplaySummary
from ..schema.errors import UsageError, whole_number
from ..schema.storage import Location
from .episodes import Episode
from .stores import Store, selection_of
from .windows import Windows, window_set_of


def replay(
    store: Store | Episode | Windows | Location,
    uri: str = DEFAULT_URI,
    *,
    stride: int | None = None,
    task: str | None = None,
    window: int | None = None,
    map: Mapping[str, str | None] | None = None,
    include_bad: bool = False,
    mix: bool = False,
    timeout: float = DEFAULT_TIMEOUT_S,
    keep_going: bool = False,
    save: str | os.PathLike[str] | None = None,
    log: str | os.PathLike[str] | None = None,
    resume: bool = False,
    again: bool = False,
    check: bool = False,
    stats: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> ReplaySummary:
    """Send every `stride`-th row (30 by default) of each episode to the prefix server, or each of some windows.

    The arguments are the flags of `epireel replay`, except that no log is kept unless `log` names a folder.
    If an episode fails, ReplayError is raised: at once, or with `keep_going` at the end.
    """
    address = public_address(uri)
    if isinstance(store, Windows) and (stride is not None or window is not None or include_bad):
        raise UsageError("Windows bring their own rows. Set step, length and skip_bad in store.windows().")
    if not isinstance(timeout, numbers.Real) or not 0 < timeout < 1e9:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if (resume and (again or log is None)) or (stats is not None and not check):
        raise UsageError("--resume needs a log and excludes --again, and --stats needs --check.")
    stride = DEFAULT_STRIDE if stride is None else whole_number("stride", stride)
    choices = Choices(stride, None if window is None else whole_number("window", window), task, map or {}, include_bad)
    plans = plan_episodes(window_set_of(store) if isinstance(store, Windows) else selection_of(store), choices, mix)
    if check:
        print(printable(describe_plan(plans, address), keep_lines=True))
        print(check_report(plans, None if stats is None else Path(stats)))
        return ReplaySummary(address)
    return send_all(
        plans,
        uri,
        timeout=timeout,
        keep_going=keep_going,
        save=save,
        log=log,
        resume=resume,
        again=again,
        progress=Progress(progress),
    )
