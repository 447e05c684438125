"""How many planted faults are found. The rules were tuned on the even episodes, and the odd ones are reported."""

import os
import pickle
import shutil
import warnings
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import epireel
from support.shared import SHARED

from .. import subjects
from ..measure import Bench
from . import doctor, in_pictures, in_touch, in_values
from .episodes import Episode, Planted, read_episodes, video_path, write_dataset

_EDGE_ROWS = 3
_GELS = 48
_EPISODES_A_DATASET, _LEAST_ROWS = 6, 200
_SPOILING = (
    *("black", "blown_out", "frozen", "held", "torn", "undecodable", "twin_cameras"),
    *("not_finite", "jump", "stuck", "gap", "step_back"),
)
Truth = dict[str, list[Planted]]


def real_stores(bench: Bench) -> list[Path]:
    """The named dataset holds the episodes of the two smaller G1 sets."""
    simulated = SHARED / "real" / "gr00t-v2.0"
    return [subjects.real(bench).store(), *([bench.store(simulated, "simulated")] if simulated.exists() else [])]


def faults(bench: Bench, half: int, tactile_videos: list[Path]) -> None:
    os.environ["SVT_LOG"] = "1"
    episodes = [each for store in real_stores(bench) for each in read_episodes(store)[half::2]]
    name = f"{subjects.real(bench).folder}-planted-{half}-{len(tactile_videos)}"
    folder = bench.footage.made(name, lambda to: _plant(to, episodes, half, tactile_videos))
    truth: Truth = pickle.loads((folder / "truth").read_bytes())
    found = defaultdict(list)
    for episode in (store := epireel.open(folder / "store")).catalog["id"].to_pylist():
        # One by one, since what never varies is judged over all that is checked together.
        found[episode] = epireel.check(store[episode], progress=False).findings.to_pylist()
    noticed = _noticed_by_doctor(bench, name, folder / "datasets") if doctor.IS_INSTALLED else {}
    truth, found = truth | (more := _among_episodes(bench, episodes))[0], found | more[1]
    results = defaultdict(list)
    for episode, planted in truth.items():
        for fault in planted:
            hits = [row for row in found[episode] if _is_about(row, fault)]
            is_exact = bool(hits) and _has_its_edges(hits, fault)
            results[fault.kind].append((is_exact, bool(hits), any(row["spoils"] for row in hits), noticed.get(episode)))
            if not is_exact:
                print(f"  missed: {episode} {fault.kind} {fault.start}:{fault.stop}; found {_rows_of(hits)}")
    for kind, each in [*sorted(results.items()), ("all", [one for own in results.values() for one in own])]:
        exact, seen, spoiling, peers = zip(*each, strict=True)
        asked = [one for one in peers if one is not None]
        detail = f"{sum(exact)} of {len(each)}; {sum(seen)} seen, {sum(spoiling)} spoil" + (
            f"; doctor {sum(asked)} of {len(asked)}" if asked else ""
        )
        bench.tell(f"found with its edges: {kind}", float(np.mean(exact)), detail, 0.95 if kind == "all" else None)
    strays = [
        row for episode, rows in found.items() for row in rows if row["spoils"] and _is_stray(row, truth[episode])
    ]
    _tell_spoiling(bench, "spoiling findings away from any planted fault", strays)
    clean = [row for each in real_stores(bench) for row in epireel.check(each, progress=False).findings.to_pylist()]
    _tell_spoiling(bench, "spoiling findings in the episodes as they are", [row for row in clean if row["spoils"]])


def real_datasets(bench: Bench, folder: Path) -> None:
    """Of each dataset in the folder: its spoiling findings, for a person to judge, and faults planted in it."""
    os.environ["SVT_LOG"] = "1"
    total: dict[str, list[tuple[bool, bool]]] = defaultdict(list)
    for dataset in sorted(path for path in folder.iterdir() if path.is_dir()):
        store = bench.footage.root / "stores" / f"real-{dataset.name}"
        if not store.exists():
            with suppress(epireel.ConvertError):  # public datasets often lack some of their videos
                epireel.convert(dataset, store, workers=1, progress=False)
        rows = [row for row in epireel.check(store, workers=1, progress=False).findings.to_pylist() if row["spoils"]]
        frames = epireel.open(store).catalog["frames"].to_pylist()
        bench.tell(f"{dataset.name}: spoiling findings", len(rows), f"in {len(frames)} episodes, {sum(frames):,} rows")
        _list(rows)
        planted = bench.footage.made(f"real-{dataset.name}-planted", partial(_plant_some, store))
        findings = epireel.check(planted / "store", workers=1, progress=False).findings.to_pylist()
        for episode, faults in pickle.loads((planted / "truth").read_bytes()).items():
            for fault in (each for each in faults if each.checks[0] in _SPOILING):
                hits = [row for row in findings if row["episode"] == episode and _is_about(row, fault)]
                total[fault.checks[0]].append((bool(hits), any(row["spoils"] for row in hits)))
    for check, results in sorted(total.items()):
        seen, invalid = np.sum(results, axis=0)
        detail = f"{seen} of {len(results)}; {invalid} spoil"
        bench.tell(f"planted in real datasets and seen: {check}", seen / len(results), detail)


def _plant_some(store: Path, folder: Path) -> None:
    truth: Truth = {}
    episodes = [each for each in read_episodes(store)[1::2] if len(each.state) >= _LEAST_ROWS]
    for number, episode in enumerate(episodes[:_EPISODES_A_DATASET]):
        random, width = np.random.default_rng(number), min(episode.state.shape[1], episode.action.shape[1])
        alike = replace(episode, state=episode.state[:, :width], action=episode.action[:, :width])
        copies = list(in_values.planted_copies(alike, random)) if width else []
        if episode.video:
            copies.append(filmed := replace(episode, name=f"{episode.name}-filmed", planted=[]))
            in_pictures.plant(filmed, number, folder / "datasets" / filmed.name, random)
        for each in copies:
            write_dataset(folder / "datasets" / each.name, each)
            truth[_id_of(each)] = each.planted
    epireel.convert(folder / "datasets", folder / "store", workers=1, progress=False)
    (folder / "truth").write_bytes(pickle.dumps(truth))


def _rows_of(hits: list[dict[str, Any]]) -> str:
    return " ".join(f"{row['start']}:{row['stop']}" for row in hits) or "nothing"


def _tell_spoiling(bench: Bench, what: str, rows: list[dict[str, Any]]) -> None:
    bench.tell(what, len(rows), most=0)
    _list(rows)


def _list(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        print(f"  {row['episode']} {row['check']} {row['key']} {row['start']}:{row['stop']} {row['detail'] or ''}")


def _is_about(row: dict[str, Any], fault: Planted) -> bool:
    if row["episode"] is None:
        return row["check"] in fault.checks and fault.key in row["detail"].split(", ")
    is_there = row["start"] < fault.stop and fault.start < row["stop"]
    if fault.element and not {fault.element, "all"} & set((row["detail"] or "").split(", ")):
        return False
    return row["check"] in fault.checks and fault.key in (None, row["key"]) and is_there


def _has_its_edges(hits: list[dict[str, Any]], fault: Planted) -> bool:
    start, stop = min(row["start"] or 0 for row in hits), max(row["stop"] or 0 for row in hits)
    return abs(start - fault.start) <= _EDGE_ROWS and abs(stop - fault.stop) <= _EDGE_ROWS


def _is_stray(row: dict[str, Any], planted: list[Planted]) -> bool:
    return not any(
        row["start"] <= each.stop + _EDGE_ROWS and each.start - _EDGE_ROWS <= row["stop"] for each in planted
    )


def _id_of(episode: Episode) -> str:
    return f"lerobot/{episode.name}/episode_000000"


def _plant(folder: Path, episodes: list[Episode], half: int, tactile_videos: list[Path]) -> None:
    truth: Truth = {}
    for number, episode in enumerate(episodes):
        random = np.random.default_rng([half, number])
        filmed = replace(episode, name=f"{episode.name}-filmed", planted=[])
        in_pictures.plant(filmed, number, folder / "datasets" / filmed.name, random)
        for each in (filmed, *in_values.planted_copies(episode, random)):
            write_dataset(folder / "datasets" / each.name, each)
            truth[_id_of(each)] = each.planted
        write_dataset(folder / "clean" / episode.name, episode)
        video_path(folder / "clean" / filmed.name, in_pictures.CAMERA).parent.mkdir(parents=True)
        shutil.copyfile(str(episode.video), video_path(folder / "clean" / filmed.name, in_pictures.CAMERA))
        write_dataset(folder / "clean" / filmed.name, episode)
    epireel.convert(folder / "datasets", folder / "store", progress=False)
    with epireel.writer(folder / "store", progress=False) as writer:
        for number, episode in enumerate(episodes[::6]):
            truth[f"depth/{number}"] = in_touch.add_depth(
                writer, f"depth/{number}", episode, np.random.default_rng([half, number])
            )
        clips = [in_touch.read_clip(video) for video in tactile_videos]
        for number in range(half, 2 * _GELS if clips else 0, 2):
            clip, random = clips[number // 12 % len(clips)], np.random.default_rng(number)
            truth[f"gel/{number}"] = in_touch.add_gel(writer, f"gel/{number}", clip, number, folder, random)
    (folder / "truth").write_bytes(pickle.dumps(truth))


def _among_episodes(bench: Bench, episodes: list[Episode]) -> tuple[Truth, dict[str, list[dict[str, Any]]]]:
    """Duplicates, and episodes that were cut short or ran on, among the tables of the real ones."""
    truth, path, own = (
        dict[str, list[Planted]](),
        bench.scratch("among"),
        [each for each in episodes if each.fps == episodes[0].fps],
    )
    with epireel.writer(path, progress=False) as writer:
        for number, episode in enumerate(own):
            count, kind = len(episode.state), {0: "duplicate", 4: "length", 8: "length"}.get(number % 12)
            rows = {4: np.arange(count // 4), 8: np.arange(3 * count).clip(max=count - 1)}.get(
                number % 12, np.arange(count)
            )
            for name, taken in [(f"among/{number}", np.arange(count)), *([(f"among/{number}b", rows)] if kind else [])]:
                writer.add(name, fps=episode.fps, state=episode.state[taken], action=episode.action[taken])
                truth[name] = [Planted(str(kind), (str(kind),), None, 0, len(taken))] if name.endswith("b") else []
    rows = epireel.check(path, progress=False).findings.to_pylist()
    return truth, {name: [row for row in rows if row["episode"] == name] for name in truth}


def _noticed_by_doctor(bench: Bench, name: str, datasets: Path) -> dict[str, bool]:
    def ask(folder: Path) -> None:
        clean = {each.name: doctor.complaints(each) for each in datasets.with_name("clean").iterdir()}
        answers = {}
        for each in datasets.iterdir():
            before = clean.get(each.name) or clean[each.name.rpartition("-")[0]]
            answers[f"lerobot/{each.name}/episode_000000"] = bool(doctor.complaints(each) - before)
        (folder / "answers").write_bytes(pickle.dumps(answers))

    with warnings.catch_warnings(action="ignore"):
        return dict(pickle.loads((bench.footage.made(f"{name}-doctor", ask) / "answers").read_bytes()))
