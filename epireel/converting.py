"""`epireel.convert`: recordings into a store. SRC may be a store too, so that a new profile needs no originals."""

import inspect
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from epireel.common.progress import Progress
from epireel.common.text import glob_matcher
from epireel.converters.mapping.parsing import GivenMapping, mapping_of, require_columns
from epireel.converters.pipeline import sources as source_options
from epireel.converters.pipeline.discovery import Discovery, FoundRecording, discover
from epireel.converters.pipeline.executors import executor_named
from epireel.converters.pipeline.mapped_job import try_rules
from epireel.converters.pipeline.planner import RunSettings, run_settings
from epireel.converters.pipeline.run import run_conversion
from epireel.converters.pipeline.summary import ConvertError, ConvertSummary
from epireel.converters.recording.commit import commit_abandoned
from epireel.converters.writing.labels import label_flags, label_text
from epireel.schema.conditions import scalar_fields
from epireel.schema.errors import EpireelError, UsageError, suggest
from epireel.schema.snapshot import is_store
from epireel.schema.storage import Location, Storage, open_storage

if TYPE_CHECKING:  # the readers are loaded only for a store in SRC, or for a check
    from epireel.readers.episode import Episode
    from epireel.readers.store import Store


def convert(
    src: "Location | Store | Episode | Iterable[Location | Store | Episode]",
    out: Location,
    *,
    profile: str | None = None,
    resize: tuple[int, int] | None = None,
    mapping: GivenMapping | None = None,
    state: str | Iterable[str] = (),
    action: str | Iterable[str] = (),
    fps: float | None = None,
    recorded_fps: float | None = None,
    episodes: str | Iterable[str] = (),
    task: str | None = None,
    outcome: str | None = None,
    id_prefix: str | None = None,
    overwrite: bool = False,
    keep_labels: bool = False,
    restore: str | Iterable[str] = (),
    repair: bool = False,
    check: bool = False,
    trim_idle: bool = False,
    workers: int | None = None,
    executor: str = "processes",
    ray_address: str | None = None,
    progress: bool = True,
    **of_sources: Any,
) -> ConvertSummary:
    """Add the recordings at or under each `src` to the store `out`. Episodes that are there already are skipped.

        summary = epireel.convert(["recordings_fail/20260602"], "store", outcome="failure")

    Episodes convert in parallel. One that fails is reported with its file and cause, and does not stop the others.
    On a second run, a recording that

    - is unchanged is skipped, even if it was copied or moved. Its `source_folder` and `path_under_src` follow a move;
    - has changed, or is another recording with the same id, fails, unless `overwrite` or `id_prefix` is given;
    - is stored under another id, whole or in part, is converted with a note, and gets the first one's `recording`;
    - was removed from the store is skipped, also under another id if its values and packets are the same;
    - is still being recorded is left for the next run, which is no failure.

    Args:
        src: a folder, a file, or an s3://, gs:// or hf://datasets/ URL; or a store, a selection or an episode, to copy
            under another profile or to map; or a list of those.
        out: the store to make or add to: a folder, s3:// or gs://.
        profile: "exact" (the default) copies the video's packets. "seek" encodes it again for quick random access, with
            some loss, and is the default with `resize`. It keeps depth and tactile streams without loss, but most
            LeRobot datasets do not say which cameras are tactile. "raw" stores plain pixels, for any Zarr reader, at
            about 90 times the size.
        resize: (height, width) for every picture. Depth takes the nearest pixel, and known intrinsics are scaled.
        mapping: a YAML file, or a dict of the same content, that says what the values mean: their names, order, units
            and rate, and where to cut. docs/guides/mapping.md explains it.
        state: without `mapping`, one or more keys to join into the state.
        action: likewise, for the action.
        fps: put the rows on a grid of this rate. It replaces the rate in `mapping`.
        recorded_fps: the rate of the recordings that have no clock, and state no rate. It replaces that in `mapping`.
        episodes: one or more globs of the ids of the only recordings to convert, such as "*/episode_00000[0-4]".
        task: label the episodes with this task.
        outcome: label them with this outcome, such as "success" or "failure".
        id_prefix: put this before each id, to keep recordings of one name apart.
        overwrite: replace episodes whose files, options or mapping have changed. Labels follow their recording, also
            to another id, and an episode whose labels cannot is not replaced. The task or outcome of an earlier run
            counts as a label, unless this run gives one too. Removed episodes stay out.
        keep_labels: with `overwrite`, confirm that each id is still the same recording. Its labels then stay, even if
            its values or pictures differ. Marked rows must still keep their times.
        restore: one or more globs of the ids of removed episodes to bring back, without their labels.
        repair: convert episodes again, with their recorded options, if they are damaged in the store or this version
            reads their recordings differently. They keep their labels. The others get their side files as they are now.
        check: then run `epireel.check` with `mark=True` on the episodes of `src`.
        trim_idle: with `check`, mark their idle ends too.
        workers: how many episodes at once. By default, as many as there are cores.
        executor: "processes" on this machine, or "ray".
        ray_address: the Ray cluster, as head:6379, or as ray://head:10001 from outside. By default, Ray's own.
        progress: show a bar and notes on stderr.

    Returns:
        A ConvertSummary, with the ids by what became of them.

    Raises:
        ConvertError: some episodes failed. The rest are converted, and its `summary` says which.
        UsageError: an argument or the mapping is wrong, a `src` does not exist, or `out` holds something other than a
            store. Nothing is written then.
        StoreError: the store cannot be reached or written.
    """
    settings = run_settings(
        profile=profile,
        resize=resize,
        of_sources=source_options.checked(of_sources),
        flags=label_flags(task, outcome),
        overwrite=overwrite,
        keep_labels=keep_labels,
        restore=restore,
        repair=repair,
        mapping=mapping_of(mapping, state, action, fps, recorded_fps),
        episodes=episodes,
    )
    execute, storage = executor_named(executor, workers, ray_address), open_storage(out)
    if trim_idle and not check:
        raise UsageError("--trim-idle needs --check.")
    discovery, stores = find_recordings(_as_list(src), storage, settings.options.of_sources)
    if prefix := label_text("id_prefix", id_prefix):
        discovery.add_prefix(prefix)
    chosen = _chosen(discovery, settings)
    if settings.mapping:
        require_columns(settings.mapping, [name for each in stores for name in scalar_fields(each.catalog)])
        tried = try_rules(settings.mapping, chosen, settings.options, dict(settings.flags), storage)
        settings = replace(settings, tried=tried)
    commit_abandoned(storage, Progress(progress))
    summary, tracebacks = run_conversion(discovery, storage, settings, execute, Progress(progress))
    ids = [*summary.converted, *summary.skipped, *summary.relabelled]
    if check and ids and (converted := _episodes_of(out, ids)):
        from epireel.checks import run

        summary.checked = run.check(
            converted,
            mark=True,
            trim_idle=trim_idle,
            workers=workers,
            executor=executor,
            ray_address=ray_address,
            progress=progress,
        )
        summary.failed |= {name: cause for name, cause in summary.checked.failed.items() if name in ids}
    if summary.failed:
        raise ConvertError(summary) from (EpireelError(tracebacks[0]) if tracebacks else None)
    return summary


def _as_list(src: Any) -> list[Any]:
    if isinstance(src, list | tuple):
        return list(src)
    from epireel.readers.episode import Episode
    from epireel.readers.store import Store

    return [src] if not isinstance(src, Iterable) or isinstance(src, str | Store | Episode) else list(src)


def _episodes_of(out: Location, ids: list[str]) -> "Store":
    from epireel.readers.filters import equal_to
    from epireel.readers.store import open_store

    store = open_store(out)
    return store.where(equal_to(store.catalog, "id", ids))


def find_recordings(
    sources: list[Any], out: Storage | None, of_sources: Mapping[str, Any]
) -> tuple[Discovery, list["Store"]]:
    """Also gives those of the sources that are stores."""
    if not sources:
        raise UsageError("Give at least one recording or folder to convert.")
    places = [each for each in sources if isinstance(each, str | os.PathLike) and not is_store(open_storage(each))]
    discovery = discover(places, out)
    if discovery.recordings:
        source_options.warn_of_unused(of_sources, {found.source for found in discovery.recordings})
    if not places and source_options.changed(of_sources):
        raise UsageError("A store is aligned and shifted already. The sources' options apply only to the originals.")
    if len(places) == len(sources):
        return discovery, []
    from epireel.copying import add_store, is_same_store
    from epireel.readers.store import as_store

    stores = [store for each in sources if each not in places for store in as_store(each).by_store()]
    for store in stores:
        if out and is_same_store(store.storage, out):
            raise UsageError(f"{store.storage.name} is both SRC and --out. Convert it into another store.")
        add_store(discovery, store)
    return discovery, stores


def _chosen(discovery: Discovery, settings: RunSettings) -> list[FoundRecording]:
    """An id may still get parent folders, so the run chooses again once it knows."""
    if not settings.episodes or not discovery.recordings:
        return discovery.recordings
    possible = [[found.id_with(parents) for parents in found.possible_parents()] for found in discovery.recordings]
    for glob in settings.episodes:
        if not any(map(glob_matcher([glob]), chain(*possible))):
            ids = [found.id for found in discovery.recordings[:5000]]
            raise UsageError(f"--episodes {glob!r} matches the id of no recording under SRC. {suggest(glob, ids, 3)}")
    return [found for found, ids in zip(discovery.recordings, possible, strict=True) if any(map(settings.chooses, ids))]


def _show_options_of_sources() -> None:
    """Put the sources' options into the signature and docstring of `convert`, for help and completion."""
    signature, options = inspect.signature(convert), source_options.declared()
    *own, _ = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=each.default)
        for name, (_, each) in options.items()
    ]
    convert.__signature__ = signature.replace(parameters=own + keywords)  # type: ignore[attr-defined]
    lines = [f"    {name} ({source}): {each.help}" for name, (source, each) in options.items()]
    heading = "Options of the installed sources. One that no recording of the run uses gets a warning:"
    convert.__doc__ = "\n".join([inspect.getdoc(convert) or "", "", heading, *lines])


_show_options_of_sources()
