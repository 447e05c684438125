"""Released names and fingerprints must not change. If one of these tests fails, fix the code."""

import json

import epireel
from epireel.compat import ReactVideoDataset
from epireel.converters.pipeline import fingerprint
from epireel.converters.pipeline.discovery import discover
from epireel.converters.pipeline.fingerprint import on_disk
from epireel.converters.writing.spec import Options
from support.recordings import REACT_STREAMS
from support.released import surface
from support.shared import REPOSITORY

GOLDEN = REPOSITORY / "tests/golden"


def test_the_public_names_arguments_and_flags_are_pinned(store):
    summaries = epireel.ConvertSummary("store"), epireel.ReplaySummary("address")
    instances = [store, store[0], store[0]["camera_top"], store.windows(1), store.windows(1).shuffled()]
    instances += [ReactVideoDataset(store[-1:]), epireel.ConvertError(summaries[0]), epireel.ReplayError(summaries[1])]
    instances += [epireel.check(store[2:3], read_only=True, progress=False)]
    pinned, current = set((GOLDEN / "surface.txt").read_text().splitlines()), set(surface(instances))
    repeatable = {line.replace("...", "") for line in current}  # a flag that may be repeated can still be given once
    lost = sorted(pinned - current - repeatable)
    assert not lost, f"these were released, and must keep working: {lost}"
    assert not current - pinned, "these are new: add them to surface.txt if they are meant to be kept for ever"


def test_fingerprints_stay_so_that_stored_episodes_are_still_skipped(tmp_path):
    videos = [f"t/videos/2026-09-14/episode_0/{name}.mp4" for name in REACT_STREAMS]
    texts = dict.fromkeys(
        [*videos, "t/meta/2026-09-14/episode_0.parquet", "d/episode_0/left.mcap", "f/processed_episode_0.hdf5"], "x"
    )
    texts["t/bad_frames.json"] = '{"episodes": {"2026-09-14/episode_0": {"ot_loss_L": [[1, 2]]}}}'
    texts["t/calibration/T_gel_to_rigid_left.json"] = '{"gel_axis_in_rigid": [0, 0, 1.5]}'
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = {}
    for claim in discover([tmp_path]).recordings:
        with on_disk(recording := claim.prepare({})) as (_, sums):
            found[claim.id] = fingerprint.content(recording, Options(), sums)
    assert found == json.loads((GOLDEN / "v1" / "fingerprints.json").read_text())
