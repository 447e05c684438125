"""`epireel.convert`: recordings, or another store, into a store."""

import inspect
import os
from collections.abc import Iterable
from functools import partial
from typing import Any

from ..common.machine import usable_cores
from ..common.progress import Progress
from ..converters.pipeline import source_options
from ..converters.pipeline.discovery import discover
from ..converters.pipeline.executors.cluster import run_on_ray
from ..converters.pipeline.executors.processes import run_in_processes
from ..converters.pipeline.planner import RunSettings
from ..converters.pipeline.run import Executor, prefixed, run_conversion
from ..converters.pipeline.summary import ConvertSummary
from ..converters.writing.labels import label_text
from ..converters.writing.options import Options
from ..schema.errors import UsageError, import_extra, whole_number
from ..schema.record import Labels
from ..schema.snapshot import is_store
from ..schema.storage import Location, open_storage
from .episodes import Episode
from .stores import Store, selection_of


def convert(
    src: Location | Store | Episode | Iterable[Location | Store | Episode],
    out: Location,
    *,
    profile: str | None = None,
    resize: tuple[int, int] | None = None,
    task: str | None = None,
    outcome: str | None = None,
    id_prefix: str | None = None,
    overwrite: bool = False,
    repair: bool = False,
    workers: int | None = None,
    executor: str = "processes",
    ray_address: str | None = None,
    progress: bool = True,
    **of_sources: Any,
) -> ConvertSummary:
    """Add the recordings at or under each `src` to the store `out`. A store, or a selection of one, is a `src` too.

    The arguments are the flags of `epireel convert`. `profile` is "exact" by default, and "seek" with `resize`.
    Episodes that are there already are skipped. If any fails, the rest are converted, and then ConvertError is raised.
    """
    options = Options(profile or ("seek" if resize else "exact"), resize, source_options.checked(of_sources))
    settings = RunSettings(options, Labels(label_text("task", task), label_text("outcome", outcome)), overwrite, repair)
    execute, storage = _executor(executor, workers, ray_address), open_storage(out)
    sources: list[Any] = [src] if not isinstance(src, Iterable) or isinstance(src, str | Store | Episode) else list(src)
    if not sources:
        raise UsageError("Give at least one recording or folder to convert.")
    places = [each for each in sources if isinstance(each, str | os.PathLike) and not is_store(open_storage(each))]
    found = discover(places)
    if found.claims:
        source_options.warn_of_unused(options.of_sources, {claim.source for claim in found.claims})
    if stores := [each for each in sources if each not in places]:
        from ..store_source import add_stores

        if not places and source_options.changed(options.of_sources):
            raise UsageError("A store is aligned and shifted already. Only the originals can be converted that way.")
        add_stores(found, [selection_of(each) for each in stores], storage)
    prefix = label_text("id_prefix", id_prefix)
    return run_conversion(prefixed(found, prefix), storage, settings, execute, Progress(progress))


def _executor(name: str, workers: int | None, ray_address: str | None) -> Executor:
    workers = None if workers is None else whole_number("workers", workers)
    if name == "ray":
        import_extra("ray", "ray")
        return partial(run_on_ray, workers=workers, address=ray_address)
    if name != "processes":
        raise UsageError(f"executor must be processes or ray, not {name!r}.")
    if ray_address:
        raise UsageError("--ray-address needs --executor ray.")
    return partial(run_in_processes, workers=workers or usable_cores())


def _with_options_of_sources() -> inspect.Signature:
    """So that `convert?` and completion show them as the keywords that they are."""
    signature = inspect.signature(convert)
    *own, _ = signature.parameters.values()
    options = (option for _, option in source_options.declared().values())
    keywords = [inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default) for each in options]
    return signature.replace(parameters=own + keywords)


convert.__signature__ = _with_options_of_sources()  # type: ignore[attr-defined]
