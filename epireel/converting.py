"""`epireel.convert`: recordings into a store. SRC may be a store too, so that a new profile needs no originals."""

import inspect
import os
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec

from epireel.checks import run
from epireel.common.progress import Progress
from epireel.converters.api import EpisodeSpec, Recording, SourcePath, StreamSpec
from epireel.converters.pipeline import sources as source_options
from epireel.converters.pipeline.discovery import Discovery, FoundRecording, SourceEpisode, discover
from epireel.converters.pipeline.executors import executor_named
from epireel.converters.pipeline.planner import run_settings
from epireel.converters.pipeline.run import run_conversion
from epireel.converters.pipeline.summary import ConvertError, ConvertSummary
from epireel.converters.writing.draft import SHARED_FIELDS
from epireel.converters.writing.edit_log import labels_of
from epireel.converters.writing.labels import label_flags, label_text
from epireel.converters.writing.revisions import column_files_of, unshifted_crcs, unshifted_table
from epireel.converters.writing.side_files import trimmed_for
from epireel.converters.writing.stored_pictures import StoredPictures
from epireel.readers.episode import Episode
from epireel.readers.filters import equal_to
from epireel.readers.opened import OpenStore
from epireel.readers.store import Store, as_store, open_store
from epireel.schema import columns
from epireel.schema.errors import EpireelError, StoreError, UsageError
from epireel.schema.record import Record
from epireel.schema.snapshot import is_store
from epireel.schema.storage import Location, Storage, open_storage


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
            under another profile; or a list of those.
        out: the store to make or add to: a folder, s3:// or gs://.
        profile: "exact" (the default) copies the video's packets. "seek" encodes it again for quick random access, with
            some loss, and is the default with `resize`. It keeps depth and tactile streams without loss, but a LeRobot
            dataset does not say which cameras are tactile. "raw" stores plain pixels, for any Zarr reader, at about 90
            times the size.
        resize: (height, width) for every picture. Depth takes the nearest pixel, and known intrinsics are scaled.
        task: label the episodes with this task.
        outcome: label them with this outcome, such as "success" or "failure".
        id_prefix: put this before each id, to keep recordings of one name apart.
        overwrite: replace episodes whose files or options have changed. Labels follow their recording, also to another
            id, and an episode whose labels cannot is not replaced. The task or outcome of an earlier run counts as a
            label, unless this run gives one too. Removed episodes stay out.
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
        UsageError: an argument is wrong, a `src` does not exist, or `out` holds something other than a store.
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
    )
    execute, storage = executor_named(executor, workers, ray_address), open_storage(out)
    if trim_idle and not check:
        raise UsageError("--trim-idle needs --check.")
    sources: list[Any] = [src] if not isinstance(src, Iterable) or isinstance(src, str | Store | Episode) else list(src)
    discovery = _find_recordings(sources, storage, settings.options.of_sources)
    if prefix := label_text("id_prefix", id_prefix):
        discovery.add_prefix(prefix)
    summary, tracebacks = run_conversion(discovery, storage, settings, execute, Progress(progress))
    ids = [*summary.converted, *summary.skipped, *summary.relabelled]
    store = open_store(out) if check and ids else None
    if store and len(chosen := store.where(equal_to(store.catalog, "id", ids))):
        summary.checked = run.check(
            chosen,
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


def _find_recordings(sources: list[Any], out: Storage, of_sources: Mapping[str, Any]) -> Discovery:
    if not sources:
        raise UsageError("Give at least one recording or folder to convert.")
    places = [each for each in sources if isinstance(each, str | os.PathLike) and not is_store(open_storage(each))]
    discovery = discover(places, out)
    if discovery.recordings:
        source_options.warn_of_unused(of_sources, {found.source for found in discovery.recordings})
    if not places and source_options.changed(of_sources):
        raise UsageError("A store is aligned and shifted already. The sources' options apply only to the originals.")
    for each in sources:
        if each not in places:
            for store in as_store(each).by_store():
                _add_store(discovery, store, out)
    return discovery


def _add_store(discovery: Discovery, store: Store, out: Storage) -> None:
    storage = store.storage
    if storage.name == out.name or (
        not storage.remote and os.path.realpath(storage.name) == os.path.realpath(out.name)
    ):
        raise UsageError(f"{storage.name} is both SRC and --out. Convert it into another store.")
    if not len(store):
        discovery.failures[storage.name] = "The selection has no episodes."
    discovery.failures |= {storage.where(path): str(error) for path, error in store.opened.unreadable.items()}
    chosen: list[Record] = []
    trimmed = cache(partial(trimmed_for, storage, chosen))  # first called after this loop, and only if one is copied
    for episode in store:
        try:
            record = episode.record
        except StoreError as error:
            discovery.failures[episode.id] = str(error)
            continue
        chosen.append(record)
        recording = Recording(
            describe=partial(_describe, storage, episode.row),
            shaped_by={"episode": episode.row["fingerprint"]},
            source_folder=record.source_folder,
        )
        with_log = msgspec.structs.replace(record, labels=labels_of(record))
        discovery.recordings.append(
            FoundRecording(
                id=episode.id,
                source=record.source,
                origin=SourcePath(f"{episode.id} of {storage.name}"),
                prepare=partial(_as_is, recording),
                source_path=record.source_path,
                from_store=SourceEpisode(storage, with_log, column_files_of(storage, record), trimmed),
            )
        )


def _as_is(recording: Recording, options: object) -> Recording:
    return recording


def _describe(storage: Storage, row: dict[str, Any], paths: dict[str, Path]) -> EpisodeSpec:
    """The episode before any shift. Its shifts come as labels, so that the copy can undo them too."""
    episode = Episode(OpenStore(storage, {}), row)
    record = episode.record.as_converted()
    with episode.explaining_errors():
        table = unshifted_table(storage, record)
        crcs = unshifted_crcs(storage, record)
        pictures = {name: StoredPictures(storage, record, name, crcs.get(name)) for name in record.streams}
    described = {name: getattr(record, name) for name in SHARED_FIELDS}
    # What the first conversion recorded about the originals, which `verify --against` needs.
    origin = record.decisions.get("from_store") or {
        "options": record.options,
        "files": msgspec.to_builtins(record.fingerprint.files),
    }
    described["decisions"] = record.decisions | {"from_store": origin | {"lineage": record.lineage}}
    ours = {*columns.COMMON.names, *map(columns.source_index, record.streams)}
    streams = {}
    for name, stored in record.streams.items():
        rows = table[columns.source_index(name)].to_numpy()
        streams[name] = StreamSpec(pictures[name], rows, record.keys[name].kind, stored.clock)
    return EpisodeSpec(
        **described,
        state_vector=record.state,
        action_vector=record.action,
        timestamps_ns=episode.column("timestamp_ns"),
        state=episode.column("state"),
        state_valid=episode.column("state_valid"),
        action=episode.column("action"),
        action_valid=episode.column("action_valid"),
        streams=streams,
        columns={name: table[name] for name in table.column_names if name not in ours},
        precise_columns=frozenset(name for name, key in record.keys.items() if key.dtype == "float64"),
        column_spaces={name: key.space for name, key in record.keys.items() if key.space},
        signals={name: episode.signal(name) for name in record.signals},
    )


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
