"""`epireel.convert`: recordings, or another store, into a store."""

import inspect
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec

from epireel.checks import run
from epireel.common.progress import Progress
from epireel.common.text import as_list, normal_name
from epireel.converters.api import EpisodeSpec, Recording, SourcePath, StreamSpec
from epireel.converters.pipeline import sources as source_options
from epireel.converters.pipeline.discovery import Claim, Found, Stored, discover
from epireel.converters.pipeline.executors import executor_named
from epireel.converters.pipeline.planner import RunSettings, copy_of
from epireel.converters.pipeline.run import prefixed, run_conversion
from epireel.converters.pipeline.summary import ConvertError, ConvertSummary
from epireel.converters.writing.draft import AS_GIVEN
from epireel.converters.writing.edit_log import logged
from epireel.converters.writing.labels import label_flags, label_text
from epireel.converters.writing.revisions import unshifted_crcs, unshifted_table, versions_of
from epireel.converters.writing.side_files import trimmed_for
from epireel.converters.writing.spec import Options
from epireel.converters.writing.stored_pictures import StoredPictures
from epireel.readers.episode import Episode, OpenStore
from epireel.readers.filters import equal_to
from epireel.readers.store import Store, as_store, open_store
from epireel.schema import columns
from epireel.schema.errors import EpireelError, StoreError, UsageError
from epireel.schema.record import Record
from epireel.schema.snapshot import is_store
from epireel.schema.storage import Location, Storage, open_storage

# MERGED from converting.py: `epireel.convert`: recordings, or another store, into a store.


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

    Args:
        src: a folder, a file, or an s3://, gs:// or hf://datasets/ URL; or a store, a selection or an episode, to copy
            under another profile; or a list of those.
        out: the store to make or add to: a folder, s3:// or gs://.
        profile: "exact" (the default) copies the video's packets. "seek" encodes it again for quick random access, with
            some loss, and is the default with `resize`. "raw" stores plain pixels, for any Zarr reader.
        resize: (height, width) for every picture.
        task: label the episodes with this task.
        outcome: label them with this outcome, such as "success" or "failure".
        id_prefix: put this before each id, to keep recordings of one name apart.
        overwrite: replace episodes whose files or options have changed. Labels follow their recording, also to another
            id, and an episode whose labels cannot is left alone. Removed episodes stay out.
        keep_labels: with `overwrite`, vouch that each id is still the same recording, so that its labels stay on it
            though its values or pictures differ.
        restore: one or more globs of the ids of removed episodes to bring back, without their labels.
        repair: convert episodes again, with their recorded options, if they are damaged in the store or this release
            reads their recordings otherwise than the one that wrote them.
        check: then run `epireel.check` with `mark=True` on the episodes of `src`.
        trim_idle: with `check`, mark their idle ends too.
        workers: how many episodes at once. By default, as many as there are cores.
        executor: "processes" on this machine, or "ray".
        ray_address: the Ray cluster. By default, Ray's own.
        progress: show a bar and notes on stderr.

    Returns:
        A ConvertSummary, with the ids by what became of them.

    Raises:
        ConvertError: some episodes failed. The rest are converted, and its `summary` says which.
        UsageError: an argument is wrong, a `src` does not exist, or `out` holds something other than a store.
        StoreError: the store cannot be reached or written.
    """
    options = Options(profile or ("seek" if resize else "exact"), resize, source_options.checked(of_sources))
    globs = [normal_name(label_text("restore", glob) or "") for glob in as_list(restore)]
    settings = RunSettings(options, label_flags(task, outcome), overwrite, repair, globs, keep_labels)
    execute, storage = executor_named(executor, workers, ray_address), open_storage(out)
    if keep_labels and not overwrite:
        raise UsageError("--keep-labels needs --overwrite.")
    if trim_idle and not check:
        raise UsageError("--trim-idle needs --check.")
    sources: list[Any] = [src] if not isinstance(src, Iterable) or isinstance(src, str | Store | Episode) else list(src)
    if not sources:
        raise UsageError("Give at least one recording or folder to convert.")
    places = [each for each in sources if isinstance(each, str | os.PathLike) and not is_store(open_storage(each))]
    found = discover(places, storage)
    if found.claims:
        source_options.warn_of_unused(options.of_sources, {claim.source for claim in found.claims})
    if stores := [each for each in sources if each not in places]:
        if not places and source_options.changed(options.of_sources):
            raise UsageError("A store is aligned and shifted already. Only the originals can be converted that way.")
        add_stores(found, [as_store(each) for each in stores], storage)
    prefix = label_text("id_prefix", id_prefix)
    summary, details = run_conversion(prefixed(found, prefix), storage, settings, execute, Progress(progress))
    ids = [*summary.converted, *summary.skipped, *summary.relabelled]
    stored = open_store(out) if check and ids else None
    if stored and len(chosen := stored.where(equal_to(stored.catalog, "id", ids))):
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
        raise ConvertError(summary) from (EpireelError(details[0]) if details else None)
    return summary


def _show_options_of_sources() -> None:
    """So that `convert?` and completion have them as the keywords that they are."""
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


# MERGED from store_source.py: A store as SRC, so that another profile needs no original.


def add_stores(found: Found, stores: list[Store], out: Storage) -> None:
    for store in (member for each in stores for member in each.by_store()):
        storage = store.storage
        if storage.name == out.name or (
            not storage.remote and os.path.realpath(storage.name) == os.path.realpath(out.name)
        ):
            raise UsageError(f"{storage.name} is both SRC and --out. Convert it into another store.")
        if not len(store):
            found.failures[storage.name] = "The selection has no episodes."
        found.failures |= {storage.where(path): str(error) for path, error in store.opened.unreadable.items()}
        chosen: list[Record] = []
        trimmed = cache(partial(trimmed_for, storage, chosen))  # called when all are chosen, if one is copied
        for data in store:
            try:
                record = data.record
            except StoreError as error:
                found.failures[data.id] = str(error)
                continue
            chosen.append(record)
            recording = copy_of(data.row["fingerprint"], partial(_describe, storage, data.row))
            versions = versions_of(storage, record)
            found.claims.append(
                Claim(
                    id=data.id,
                    source=record.source,
                    origin=SourcePath(f"{data.id} of {storage.name}"),
                    prepare=partial(_as_is, replace(recording, source_folder=record.source_folder)),
                    source_path=record.source_path,
                    stored=Stored(
                        logged(record),
                        versions,
                        record.lineage,
                        record.options,
                        record.frames,
                        record.fps,
                        record.lossy,
                        storage,
                        record.side_files,
                        trimmed,
                    ),
                )
            )


def _as_is(recording: Recording, options: object) -> Recording:
    return recording


def _describe(storage: Storage, row: dict[str, Any], paths: dict[str, Path]) -> EpisodeSpec:
    """As it was converted. Its shifts come as labels, so the copy can take them back too."""
    data = Episode(OpenStore(storage, {}), row)
    record = data.record.as_converted()
    with data.explaining_errors():
        table = unshifted_table(storage, record)
        crcs = unshifted_crcs(storage, record)
        pictures = {name: StoredPictures(storage, record, name, crcs.get(name)) for name in record.streams}
    described = {name: getattr(record, name) for name in AS_GIVEN}
    # The first conversion's account of the originals, which `verify --against` needs.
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
        timestamps_ns=data.column("timestamp_ns"),
        state=data.column("state"),
        state_valid=data.column("state_valid"),
        action=data.column("action"),
        action_valid=data.column("action_valid"),
        streams=streams,
        columns={name: table[name] for name in table.column_names if name not in ours},
        precise_columns=frozenset(name for name, key in record.keys.items() if key.dtype == "float64"),
        column_spaces={name: key.space for name, key in record.keys.items() if key.space},
        signals={name: data.signal(name) for name in record.signals},
    )
