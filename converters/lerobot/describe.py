"""A LeRobot episode: a row for each row of its table."""

import math
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epireel.converters.api import (
    EpisodeSpec,
    Recording,
    SourceError,
    Span,
    VideoFile,
    numbers,
    seconds_to_ns,
    without_strays,
)
from epireel.converters.lerobot import pictures
from epireel.converters.lerobot.clips import SharedVideo
from epireel.converters.lerobot.entries import Entry
from epireel.converters.lerobot.info import ACTION, STATE, Info
from epireel.converters.lerobot.rows import SUBTASKS, TABLE, listed_tasks, read_rows, read_subtasks
from epireel.converters.lerobot.vectors import vector

_EVEN_WITHIN_S = 1e-3


@dataclass(frozen=True)
class Episode:
    dataset: str
    info: Info
    entry: Entry
    shares_table: bool
    shared_videos: dict[str, SharedVideo]
    """For each camera whose file is shared."""


@dataclass(frozen=True, kw_only=True)
class EpisodeRecording(Recording):
    episode: Episode
    """So that the plain reading knows which files the episode shares, and with whom."""


def describe(episode: Episode, paths: dict[str, Path]) -> EpisodeSpec:
    info, notes = episode.info, list[str]()
    table, tasks = read_rows(paths[TABLE])
    if not len(table):
        raise SourceError(f"{episode.entry.where} gives episode {episode.entry.number} no rows.")
    own = {
        name: column.combine_chunks()
        for name, column in zip(table.column_names, _in_order(table, notes).columns, strict=True)
    }
    rows = np.arange(len(table))
    if (frame_index := _scalars(own, "frame_index")) is not None and np.array_equal(frame_index, rows):
        del own["frame_index"]
    if (named := _scalars(own, "episode_index")) is not None and (named != episode.entry.number).any():
        notes.append(
            f"Its rows say that they are of episode {named[0]:.0f}. Unless it was renumbered, the table is another's."
        )
    times_ns = _times_ns(own, info.fps, len(rows), notes)
    seconds = rows / info.fps if times_ns is None else times_ns / 1e9
    steady = seconds if times_ns is None else without_strays(times_ns) / 1e9
    paired, not_kept = _pictures(episode, own, paths, steady, notes)
    state, action = (_take_vectors(own, key, notes) for key in (STATE, ACTION))
    # Our own export writes it.
    flags = numbers(own["state_valid"], "bool") if "state_valid" in own else None
    has_flags = state is not None and flags is not None and flags.shape == state.shape and np.isfinite(state).all()
    runs = _task_runs(own, tasks, episode.entry, notes)
    if len(runs) > 1 and "task" not in own:
        own["task"] = pa.array([run.reason for run in runs for _ in range(run.start, run.stop)])
    subtasks = _add_subtasks(own, paths)
    success = _scalars(own, "next.success")
    names = {"state": STATE if state is not None else None, "action": ACTION if action is not None else None}
    names |= {name: key for key, name in info.stream_names.items() if name in paired}
    row_times = {"timestamp_ns": np.round(seconds * 1e9).astype(np.int64)}
    return EpisodeSpec(
        fps=info.fps if times_ns is None else None,
        declared_fps=info.fps,
        timestamps_ns=times_ns,
        streams={name: each.stream for name, each in paired.items()},
        state=state,
        state_valid=flags if has_flags else None,
        state_vector=None if state is None else vector(info, STATE, state.shape[1], episode.dataset),
        action=action,
        action_vector=None if action is None else vector(info, ACTION, action.shape[1], episode.dataset),
        columns=own,
        precise_columns=[name for name, column in own.items() if _item_type(column.type) == pa.float64()],
        signals={
            f"{name}_originals": row_times | {"bytes": each.originals}
            for name, each in paired.items()
            if each.originals
        },
        findings=[span for each in paired.values() for span in each.findings],
        task=runs[0].reason or None,
        task_spans=runs if len(runs) > 1 else (),
        outcome=None if success is None or np.isnan(success).all() else "success" if (success > 0).any() else "failure",
        embodiment=info.robot,
        is_robot=True if info.robot else None,
        recording=_recording(episode.entry),
        decisions={"lossy_source": True} if episode.entry.fields.get("epireel/lossy") is True else {},
        features=info.features,
        original_keys={name: key for name, key in names.items() if key},
        notes=notes + [note for each in paired.values() for note in each.notes],
        not_kept=not_kept,
        source_metadata={
            "info": info.lasting,
            "episode": episode.entry.lasting,
            "tasks": tasks,
            "modality": info.modality,
            **subtasks,
        },
    )


def _recording(entry: Entry) -> str | None:
    """Our own export says what each episode was cut from."""
    named = entry.fields.get("epireel/recording") or entry.fields.get("epireel/episode")
    return named if named and isinstance(named, str) else None


def _add_subtasks(own: dict[str, pa.Array], paths: dict[str, Path]) -> dict[str, Any]:
    """Gives the rows their texts, and returns what the record keeps. An index without a text gives an empty one."""
    if SUBTASKS not in paths or (indexes := _scalars(own, "subtask_index")) is None:
        return {}
    texts = read_subtasks(paths[SUBTASKS])
    own.setdefault("subtask", pa.array([texts.get(index, "") for index in indexes.tolist()]))
    return {"subtasks": texts}


def _scalars(columns: dict[str, pa.Array], name: str) -> NDArray[Any] | None:
    """A feature of shape [1] may be a number or a list of one."""
    values = numbers(columns[name]) if name in columns else None
    return values.ravel() if values is not None and values.size == len(values) else None


def _item_type(kind: pa.DataType) -> pa.DataType:
    return _item_type(kind.value_type) if hasattr(kind, "value_type") else kind


def _in_order(table: pa.Table, notes: list[str]) -> pa.Table:
    given = _scalars(
        {"frame_index": table["frame_index"]} if "frame_index" in table.column_names else {}, "frame_index"
    )
    if given is None or (np.diff(given) > 0).all():
        return table
    if len(np.unique(given)) < len(given):
        notes.append("Its frame_index repeats, so the rows are taken as they lie.")
        return table
    notes.append("Its rows were out of order, and were sorted by frame_index.")
    return table.take(np.argsort(given))


def _times_ns(own: dict[str, pa.Array], fps: float, count: int, notes: list[str]) -> NDArray[Any] | None:
    """None where they are only the row's number over the rate, as they nearly always are."""
    seconds = _scalars(own, "timestamp")
    if seconds is None or np.allclose(seconds, np.arange(count) / fps, rtol=2e-7, atol=_EVEN_WITHIN_S):
        return None
    try:
        if seconds.max() > seconds.min():
            return seconds_to_ns(seconds, "Its timestamp column")
    except SourceError:
        pass
    notes.append(f"Its timestamps are not usable seconds, so times are from the nominal {fps:g} fps.")
    return None


def _pictures(
    episode: Episode, own: dict[str, pa.Array], paths: dict[str, Path], seconds: NDArray[Any], notes: list[str]
) -> tuple[dict[str, pictures.Paired], list[str]]:
    """Takes the image columns out of `own`."""
    info, paired, not_kept = episode.info, {}, []
    for key, name in info.stream_names.items():
        if (file := f"{key}.mp4") in paths:
            table = info.depth_table(key) if info.is_depth(key) else None
            shared = episode.shared_videos.get(key)
            clip = shared.clip(episode.entry.number) if shared else None
            video = VideoFile(
                paths[file], file, length_s=clip.stop - clip.start if clip else math.inf, depth_table=table
            )
            # A clock that does not start in the video, such as Unix time, counts from its first row.
            start = seconds[0] if not 0 <= seconds[0] <= video.seconds[-1] else 0
            paired[name] = pictures.of_video(name, video, seconds - start, info.fps, clip.doubt if clip else None)
            not_kept += video.not_kept
            not_kept += [f"{file}: its {kind} track" for kind in shared.extent().other_tracks] if shared else []
            if table is not None and not video.is_depth:
                notes.append(f"{name} is declared as depth, but is {video.pixel_format} video. It is kept as colour.")
        elif key in own and key in info.keys_of("image"):
            paired[name] = pictures.of_images(name, key, own.pop(key), info.fps, info.details(key).get("depth_unit"))
        else:
            notes.append(f"Its features list the camera {key}, which no episode has.")
            continue
        stream = paired[name].stream
        paired[name].stream = replace(stream, kind=stream.kind or info.kind_of(key, stream.pictures.coding.is_depth))
    return paired, not_kept


def _take_vectors(own: dict[str, pa.Array], key: str, notes: list[str]) -> NDArray[Any] | None:
    """Its column stays in `own` unless it is float32, which the store's state and action hold whole."""
    values = numbers(own[key]) if key in own else None
    if values is None or values.ndim > 2 or not values.size:
        cause = f"Its {key} is not one vector a row, and stays a column" if key in own else f"It has no {key}"
        notes.append(f"{cause}, so the episode has no {key.removeprefix('observation.')}.")
        return None
    if _item_type(own[key].type) == pa.float32():
        del own[key]
    return values.reshape(len(values), -1)


def _task_runs(own: dict[str, pa.Array], tasks: dict[int, str], entry: Entry, notes: list[str]) -> list[Span]:
    """The rows say which task is theirs. The episode's own list may hold other labels too, such as `valid`."""
    indexes, listed = _scalars(own, "task_index"), listed_tasks(entry)
    if indexes is None or not set(indexes.tolist()) <= tasks.keys():
        notes.append(
            f"Its rows name no task that the dataset lists{', so the first of its entry is used' * bool(listed)}."
        )
        return [Span(0, entry.length, listed[0] if listed else "")]
    runs: list[Span] = []
    for task, rows in groupby(tasks[index] for index in indexes.tolist()):
        start = runs[-1].stop if runs else 0
        runs.append(Span(start, start + len(list(rows)), task))
    if len(runs) > 1:
        notes.append("Its task changes within the episode. Each row keeps its own, and the catalog has the first.")
    return runs
