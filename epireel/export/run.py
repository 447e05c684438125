"""Runs an export: makes the plan, adds each segment to the dataset, and says what happened."""

import math
import os
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from epireel.common.machine import usable_cores
from epireel.common.progress import Progress
from epireel.common.text import as_lines, counted, printable
from epireel.export import findings
from epireel.export.cameras import Images, ImageWriter, Video, VideoWriter, sampled_pictures
from epireel.export.dataset import Dataset, Version2, Version3
from epireel.export.folder import Folder, Summary, inputs_of, write_manifest
from epireel.export.link import LinkWriter
from epireel.export.packets import Obstacle, joining_of
from epireel.export.plan import Plan, make_plan
from epireel.export.sampling import sampling_step
from epireel.export.side_files import copy_side_files
from epireel.readers.episode import Episode
from epireel.readers.store import Store, as_store
from epireel.readers.training.splits import Split
from epireel.schema.errors import DamageError, UsageError
from epireel.schema.storage import Location
from epireel.seek_copy import SeekCopy

_NOTES_FILE = "meta/epireel.txt"
_STORE_FILE = "meta/epireel-store.json"
_LINK_STEP = 30
_MOST_WAITING_PIXEL_BYTES = 2 << 30
_HOW_TO_TRAIN = "Run lerobot-train with --dataset.discover_packages_path=epireel.integrations.lerobot."


@dataclass(frozen=True, repr=False)
class ExportSummary:
    """What `export` wrote. Print it to read it.

        print(epireel.export(store, "dataset"))

    Attributes:
        out: the dataset's folder.
        is_link: whether it is only a link.
        episodes: how many the dataset has. Each clean segment of the store is one.
        frames: how many rows it has.
        fps: its rate.
        notices: sentences on what a trainer should know, such as video that was encoded again.
        left_out: what the store has, and the dataset does not.
        is_unchanged: whether the folder held this very export already, so that nothing was written.
    """

    out: Path
    is_link: bool
    episodes: int
    frames: int
    fps: float
    notices: list[str]
    left_out: list[str]
    is_unchanged: bool = False

    def notes(self) -> str:
        """The part of the summary that is also kept in the dataset."""
        lines = [*(f"Note: {notice}" for notice in self.notices), "Left out:", *(f"  {x}" for x in self.left_out)]
        return as_lines(lines)

    def __dir__(self) -> list[str]:
        return [each.name for each in fields(ExportSummary)]

    def __repr__(self) -> str:
        size = f"{counted(self.episodes, 'episode')}, {counted(self.frames, 'frame')} at {self.fps} fps"
        done = f"Linked {size}, in {self.out}. {_HOW_TO_TRAIN}" if self.is_link else f"Wrote {size}, to {self.out}."
        if self.is_unchanged:
            done = f"{self.out} is up to date, with {size}. Nothing was written."
        return f"{printable(done)}\n{self.notes()}"


def export(
    store: Store | Episode | Location,
    path: str | os.PathLike[str],
    *,
    version: str = "3.0",
    link: bool = False,
    seek_copy: str | os.PathLike[str] | None = None,
    split: Split | None = None,
    overwrite: bool = False,
    decode_all: bool = False,
    ignore_findings: bool = False,
    progress: bool = True,
) -> ExportSummary:
    """Write a selection as a LeRobot dataset, as `epireel export` does.

        epireel.export(store.select(source="karma"), "dataset")

    Args:
        store: a store, a selection such as one side of `Store.split`, an episode, or a store's path.
        path: a new or empty folder on this machine. The dataset appears only when it is complete. If the folder holds
            this very export already, it is left alone.
        version: "3.0", or "2.1" for openpi and GR00T.
        link: write only meta/. LeRobot 0.7 then reads the rows from the store.
        seek_copy: with `link`, a folder for quick random reads, with some loss, as in `Store.windows`.
        split: "train", "test" or "all" of the source's own split, if it has one. By default "train", or the side that
            `Store.source_split` gave.
        overwrite: replace an earlier export in the folder, if it differs.
        decode_all: decode every frame. That makes the statistics of pictures exact, and finds frames that were damaged
            in the recording. By default, a dataset of 1,000 rows or more is only sampled.
        ignore_findings: also export rows that `check` has found invalid, and that are neither marked nor dismissed.
        progress: print progress to stderr.

    Returns:
        An ExportSummary.

    Raises:
        UsageError: an argument is wrong, the folder holds something else, the episodes do not fit one dataset, or rows
            have an open finding that makes them invalid. Nothing is written then.
    """
    chosen = as_store(store)
    if str(version) not in ("3.0", "2.1"):
        raise UsageError(f'version must be "3.0" or "2.1", not {version!r}.')
    if split not in ((None, chosen.part) if chosen.part else (None, "train", "test", "all")):
        known = f"{chosen.part!r} for this side of a split" if chosen.part else '"train", "test" or "all"'
        raise UsageError(f"split must be {known}, not {split!r}.")
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"path must be a folder, not a {type(path).__name__}.")
    flags: list[str] | None = [] if link and len(chosen) == len(chosen.opened.members[0].whole_catalog()) else None
    side = split or chosen.part or "train"
    return export_lerobot(
        chosen,
        Path(path),
        Progress(progress),
        str(version),
        link,
        flags,
        side,
        overwrite,
        decode_all,
        seek_copy,
        ignore_findings,
    )


def export_lerobot(
    store: Store,
    out: Path,
    progress: Progress,
    version: str,
    link: bool,
    selection: list[str] | None,
    split: Split = "train",
    overwrite: bool = False,
    decode_all: bool = False,
    seek_copy: Location | None = None,
    ignore_findings: bool = False,
) -> ExportSummary:
    """`selection` has the flags that chose the episodes. A link keeps them, to check them and to repeat the command."""
    if link and version == "2.1":
        raise UsageError(
            "--link cannot go with --lerobot-version 2.1, whose loaders read only their own files. Leave one out."
        )
    if link and overwrite:
        raise UsageError("--overwrite cannot go with --link. To make a link again, delete its meta/ first.")
    if seek_copy is not None and not link:
        raise UsageError(
            "--seek-copy needs --link. For a full export with short GOPs, convert with --profile seek first."
        )
    folder, copy = Folder(out := out.expanduser()), None if seek_copy is None else SeekCopy(seek_copy)
    if copy and copy.folder.is_relative_to(out.resolve()):
        raise UsageError(f"A seek copy outlives its links, so it cannot be in {out}. Give it a folder of its own.")
    found = _open_findings(store, ignore_findings)
    facts = [(each.episode.id, each.finding) for each in found]
    inputs = None if link else inputs_of(store, facts, (version, split, decode_all, ignore_findings))
    if inputs and folder.earlier:
        if not (changes := folder.changes(inputs)):
            return ExportSummary(out, False, **msgspec.structs.asdict(folder.earlier.summary), is_unchanged=True)
        if not overwrite:
            raise UsageError(
                f"{out} holds an earlier export, but {' and '.join(changes)}. Replace it with --overwrite, or give "
                "another folder."
            )
    folder.entries_to_replace(overwrite)
    plan = make_plan(store, split, is_version_2=version == "2.1")
    _stop_at_findings(plan, found, ignore_findings)
    rows = sum(stop - start for pairs in plan.runs.values() for start, stop in pairs)
    step = 1 if decode_all else _LINK_STEP if link else sampling_step(rows)
    with folder.staged(overwrite) as root:
        with ExitStack() as cleanup:
            dataset: Dataset
            if link:
                dataset = LinkWriter(root, plan, cleanup, out, selection, copy, ignore_findings, decode_all)
            else:
                dataset = (Version2 if version == "2.1" else Version3)(root, plan, cleanup)
            threads = ThreadPoolExecutor(usable_cores())
            cleanup.callback(threads.shutdown, cancel_futures=True)
            encodings = _add_segments(plan, dataset, _started(plan, dataset, link, step, threads), progress)
            left_out = plan.left_out if link else plan.left_out + copy_side_files(plan, root)
            notices = plan.notices + dataset.finish()
        if not link:
            notices += encodings.notices(dataset) + _sampling_notices(plan, step)
        summary = ExportSummary(out, link, dataset.episodes, dataset.frames, plan.fps, notices, left_out)
        dataset.write_json(_STORE_FILE, {"version": store.version, "at": store.opened.members[0].at})
        (root / _NOTES_FILE).write_text(summary.notes() + "\n", encoding="utf-8")
        if inputs:
            write_manifest(root, inputs, Summary(dataset.episodes, dataset.frames, plan.fps, notices, left_out))
    return summary


def _open_findings(store: Store, is_ignored: bool) -> list[findings.OpenFinding]:
    try:
        return list(findings.open_findings(store))
    except DamageError as error:
        if not is_ignored:
            raise DamageError(f"{error.args[0]} Or export without them, with --ignore-findings.") from None
        return []


def _stop_at_findings(plan: Plan, found: list[findings.OpenFinding], is_ignored: bool) -> None:
    ids = plan.store.catalog["id"].to_pylist()
    found = findings.in_rows(found, {ids[number]: pairs for number, pairs in plan.runs.items()})
    if found and not is_ignored:
        anyway = "To export them all the same, add --ignore-findings."
        raise UsageError(findings.refusal(found, "Nothing was written. The selection has", anyway))
    if found:
        plan.notices.append(f"It has rows that `epireel check` has found invalid: {findings.extent(found)}.")


def _sampling_notices(plan: Plan, step: int) -> list[str]:
    notice = (
        f"The statistics of pictures come from a sample, for which about 1 frame in {step} was decoded. With "
        "--decode-all they are exact, and every frame is checked for damage in the recording."
    )
    return [notice] if step > 1 and plan.features.cameras else []


class _Started(NamedTuple):
    """A segment whose cameras are being written."""

    episode: Episode
    start: int
    stop: int
    jobs: dict[str, Future[Video | Images]]


def _started(plan: Plan, dataset: Dataset, link: bool, step: int, threads: Executor) -> Iterator[_Started]:
    """Each camera of a segment is a job for a thread, from when the segment is taken."""
    cameras, as_video, segments = plan.features.cameras, {} if link else plan.features.videos, 0
    joinings = {key: joining_of(plan.store, plan.runs, each.name, each.key) for key, each in as_video.items()}
    for number, pairs in plan.runs.items():
        episode = plan.store.episode(number)
        videos = {key: VideoWriter(episode, each, plan.fps, joinings[key], step) for key, each in as_video.items()}
        images = {key: ImageWriter(episode, camera) for key, camera in cameras.items() if key not in videos}
        for start, stop in pairs:
            jobs: dict[str, Future[Video | Images]] = {}
            for key, camera in cameras.items():
                if link:
                    jobs[key] = threads.submit(sampled_pictures, episode, camera, start, stop, step)
                elif key in videos:
                    jobs[key] = threads.submit(videos[key].write, dataset.clip_path(key, segments), start, stop)
                else:
                    jobs[key] = threads.submit(images[key].collect, start, stop, step)
            yield _Started(episode, start, stop, jobs)
            segments += 1


def _add_segments(plan: Plan, dataset: Dataset, segments: Iterator[_Started], progress: Progress) -> "_Encodings":
    """They are added in order, so the dataset does not depend on which thread is done first."""
    encodings = _Encodings()
    with progress.counting("Exporting", sum(map(len, plan.runs.values())), "segment"):
        waiting = deque(islice(segments, _segments_at_once(plan)))
        while waiting:
            episode, start, stop, jobs = waiting.popleft()
            pictures = {key: job.result() for key, job in jobs.items()}
            waiting += islice(segments, 1)
            dataset.add(episode, start, stop, pictures)
            for key, written in pictures.items():
                encodings.add(plan.features.cameras[key].name, written)
            progress.advance(f"exported rows {start}:{stop} of {episode.id}")
    return encodings


def _segments_at_once(plan: Plan) -> int:
    """Enough for all cores. But clips wait on disk, and columns of images wait in memory."""
    cameras = plan.features.cameras
    row_bytes = sum(math.prod(each.key.shape) for key, each in cameras.items() if key not in plan.features.videos)
    longest = max(stop - start for pairs in plan.runs.values() for start, stop in pairs)
    enough = 1 + math.ceil(2 * usable_cores() / max(len(cameras), 1))
    return max(1, min(enough, _MOST_WAITING_PIXEL_BYTES // max(row_bytes * longest, 1)))


class _Encodings:
    """Counts, for each stream, what could not simply be copied."""

    def __init__(self) -> None:
        self._whole_segments = Counter[tuple[str, bool, Obstacle]]()
        self._frames_at_cuts = Counter[tuple[str, bool]]()
        self._as_png, self._open_gops = Counter[str](), Counter[str]()

    def add(self, stream: str, written: Video | Images) -> None:
        if isinstance(written, Images):
            self._as_png[stream] += not written.are_copied
        elif written.why_encoded:
            self._whole_segments[stream, written.is_lossless, written.why_encoded] += 1
        else:
            self._frames_at_cuts[stream, written.is_lossless] += written.encoded_frames
            self._open_gops[stream] += written.hides_keyframes

    def notices(self, dataset: Dataset) -> list[str]:
        episodes, loss = counted(dataset.episodes, "episode"), {True: "without loss", False: "with some loss"}
        notices = [
            f"{stream} was re-encoded, {loss[is_lossless]}, in {count:,} of {episodes}: {obstacle}."
            for (stream, is_lossless, obstacle), count in sorted(self._whole_segments.items())
        ]
        notices += [
            f"{stream} has {counted(count, 'frame')} encoded again, {loss[is_lossless]}, next to cuts inside a GOP."
            for (stream, is_lossless), count in (+self._frames_at_cuts).items()
        ]
        notices += [
            f"{stream} was written as PNG images of the store's pixels, without loss, in {count:,} of {episodes}."
            for stream, count in (+self._as_png).items()
        ]
        notices += [
            f"{stream} has open GOPs in {count:,} of {episodes}, so random reads are slow. Their keyframes are not "
            "marked, because LeRobot would otherwise miss frames when it seeks."
            for stream, count in (+self._open_gops).items()
        ]
        for key, formats in dataset.formats.items():
            if len(kinds := sorted({f"{each.codec} {each.pixel_format}" for each in formats})) > 1:
                notices.append(
                    f"The files of {key} are {' and '.join(kinds)}. meta/info.json names the most common format. "
                    "LeRobot cannot merge files of different codecs."
                )
        return notices
