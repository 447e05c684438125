"""Runs an export: makes the plan, adds each segment to the dataset, and says what happened."""

import os
import re
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

from epireel.common.machine import usable_cores
from epireel.common.progress import Progress
from epireel.common.text import as_lines, counted, printable
from epireel.export.cameras import Images, ImageWriter, Video, VideoWriter, sampled_pictures
from epireel.export.dataset import Dataset, Version2, Version3
from epireel.export.link import LinkWriter
from epireel.export.packets import Obstacle, joining_of
from epireel.export.plan import Plan, make_plan
from epireel.export.side_files import copy_side_files
from epireel.readers.episode import Episode
from epireel.readers.store import Store, as_store
from epireel.readers.training.splits import Split
from epireel.schema.errors import EpireelError, UsageError
from epireel.schema.storage import Location

_NOTES_FILE = "meta/epireel.txt"
_STORE_FILE = "meta/epireel-store.json"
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
    """

    out: Path
    is_link: bool
    episodes: int
    frames: int
    fps: float
    notices: list[str]
    left_out: list[str]

    def notes(self) -> str:
        """The part of the summary that is also kept in the dataset."""
        lines = [*(f"Note: {notice}" for notice in self.notices), "Left out:", *(f"  {x}" for x in self.left_out)]
        return as_lines(lines)

    def __dir__(self) -> list[str]:
        return [each.name for each in fields(ExportSummary)]

    def __repr__(self) -> str:
        size = f"{counted(self.episodes, 'episode')}, {counted(self.frames, 'frame')} at {self.fps} fps"
        done = f"Linked {size}, in {self.out}. {_HOW_TO_TRAIN}" if self.is_link else f"Wrote {size}, to {self.out}."
        return f"{printable(done)}\n{self.notes()}"


def export(
    store: Store | Episode | Location,
    path: str | os.PathLike[str],
    *,
    version: str = "3.0",
    link: bool = False,
    split: Split | None = None,
    progress: bool = True,
) -> ExportSummary:
    """Write a selection as a LeRobot dataset, as `epireel export` does.

        epireel.export(store.select(source="karma"), "dataset")

    Args:
        store: a store, a selection such as one side of `Store.split`, an episode, or a store's path.
        path: a new or empty folder on this machine. The dataset appears only when it is complete.
        version: "3.0", or "2.1" for openpi and GR00T.
        link: write only meta/. LeRobot 0.7 then reads the rows from the store.
        split: "train", "test" or "all" of the source's own split, if it has one. By default "train", or the side that
            `Store.source_split` gave.
        progress: print progress to stderr.

    Returns:
        An ExportSummary.

    Raises:
        UsageError: an argument is wrong, or the episodes do not fit one dataset. Nothing is written then.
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
    return export_lerobot(
        chosen, Path(path), Progress(progress), str(version), link, flags, split or chosen.part or "train"
    )


def export_lerobot(
    store: Store,
    out: Path,
    progress: Progress,
    version: str,
    link: bool,
    selection: list[str] | None,
    split: Split = "train",
) -> ExportSummary:
    """`selection` has the flags that chose the episodes. A link keeps them, to check them and to repeat the command."""
    if link and version == "2.1":
        raise UsageError(
            "--link cannot go with --lerobot-version 2.1, whose loaders read only their own files. Leave one out."
        )
    out = out.expanduser()
    _require_empty_folder(out)
    plan = make_plan(store, split, is_version_2=version == "2.1")
    with _staged(out) as root, ExitStack() as cleanup:
        dataset: Dataset
        if link:
            dataset = LinkWriter(root, plan, cleanup, out, selection)
        else:
            dataset = (Version2 if version == "2.1" else Version3)(root, plan, cleanup)
        threads = ThreadPoolExecutor(usable_cores())
        cleanup.callback(threads.shutdown, cancel_futures=True)
        encodings = _add_segments(plan, dataset, link, threads, progress)
        left_out = plan.left_out if link else plan.left_out + copy_side_files(plan, root)
        notices = plan.notices + dataset.finish()
        if not link:
            notices += encodings.notices(dataset)
        summary = ExportSummary(out, link, dataset.episodes, dataset.frames, plan.fps, notices, left_out)
        dataset.write_json(_STORE_FILE, {"version": store.version, "at": store.opened.members[0].at})
        (root / _NOTES_FILE).write_text(summary.notes() + "\n", encoding="utf-8")
    return summary


def _add_segments(plan: Plan, dataset: Dataset, link: bool, threads: Executor, progress: Progress) -> "_Encodings":
    """Each camera of a segment is written on its own thread."""
    encodings, cameras = _Encodings(), plan.features.cameras
    as_video = {} if link else plan.features.videos
    joinings = {key: joining_of(plan.store, plan.runs, each.name, each.key) for key, each in as_video.items()}
    with progress.counting("Exporting", sum(map(len, plan.runs.values())), "segment"):
        for number, pairs in plan.runs.items():
            episode = plan.store.episode(number)
            videos = {key: VideoWriter(episode, camera, plan.fps, joinings[key]) for key, camera in as_video.items()}
            images = {key: ImageWriter(episode, camera) for key, camera in cameras.items() if key not in videos}
            for start, stop in pairs:
                jobs: dict[str, Future[Video | Images]] = {}
                for key, camera in cameras.items():
                    if link:
                        jobs[key] = threads.submit(sampled_pictures, episode, camera, start, stop)
                    elif key in videos:
                        jobs[key] = threads.submit(videos[key].write, dataset.next_video_path(key), start, stop)
                    else:
                        jobs[key] = threads.submit(images[key].collect, start, stop)
                pictures = {key: job.result() for key, job in jobs.items()}
                dataset.add(episode, start, stop, pictures)
                for key, written in pictures.items():
                    encodings.add(cameras[key].name, written)
                progress.advance(f"exported rows {start}:{stop} of {episode.id}")
    return encodings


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


def _require_empty_folder(out: Path) -> None:
    if re.match(r"(s3|gs|https?):/", str(out)):
        raise UsageError(f"{out} is not a folder on this machine. Export to a local folder, and upload that.")
    if os.path.lexists(out) and not out.is_dir():
        raise UsageError(f"{out} is not a folder. Give a new or empty folder.")
    if out.is_dir() and (names := sorted(os.listdir(out))):
        raise UsageError(f"{out} is not empty: it contains {', '.join(names[:3])}. Give a new or empty folder.")


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A hidden folder to write in, so that `out` gets a complete dataset or nothing. A killed export leaves it behind.

    If `out` exists, it may be a mount point or someone's working folder, so it is filled and not replaced.
    """
    existed = out.is_dir()
    stage = (out if existed else out.parent) / f".epireel-export-{secrets.token_hex(4)}"
    try:
        stage.mkdir(parents=True)
        yield stage
        if existed:
            # meta/ moves last, since a folder without it is not a dataset.
            for name in sorted(os.listdir(stage), key=lambda name: name == "meta"):
                (stage / name).rename(out / name)
        else:
            stage.rename(out)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise EpireelError(f"Cannot write {out}: {cause}. Free some space, or give another folder.") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)
