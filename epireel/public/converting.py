"""`epireel.convert`: recordings, or another store, into a store."""

import inspect
import os
from collections.abc import Iterable
from typing import Any

from epireel.common.progress import Progress
from epireel.common.text import normal_name
from epireel.converters.pipeline import source_options
from epireel.converters.pipeline.discovery import discover
from epireel.converters.pipeline.executors.choice import executor_named
from epireel.converters.pipeline.planner import RunSettings
from epireel.converters.pipeline.run import prefixed, run_conversion
from epireel.converters.pipeline.summary import ConvertError, ConvertSummary
from epireel.converters.writing.labels import label_flags, label_text
from epireel.converters.writing.options import Options
from epireel.public import checking
from epireel.readers.episode import Episode
from epireel.readers.filters import as_list, equal_to
from epireel.readers.store import Store, as_store, open_store
from epireel.schema.errors import EpireelError, UsageError
from epireel.schema.snapshot import is_store
from epireel.schema.storage import Location, open_storage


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
        from epireel.store_source import add_stores

        if not places and source_options.changed(options.of_sources):
            raise UsageError("A store is aligned and shifted already. Only the originals can be converted that way.")
        add_stores(found, [as_store(each) for each in stores], storage)
    prefix = label_text("id_prefix", id_prefix)
    summary, details = run_conversion(prefixed(found, prefix), storage, settings, execute, Progress(progress))
    ids = [*summary.converted, *summary.skipped, *summary.relabelled]
    stored = open_store(out) if check and ids else None
    if stored and len(chosen := stored.where(equal_to(stored.catalog, "id", ids))):
        summary.checked = checking.check(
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
