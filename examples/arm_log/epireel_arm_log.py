"""A source plug-in for a small lab's layout. `pip install examples/arm_log`, and `epireel convert` takes it.

cups/run_1/arm_log.csv       time_s, and for each joint `<name>.pos` and `<name>.target`
cups/run_1/front/0.jpg ...   a folder for each camera, with a JPEG for each row
"""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from epireel.converters import api

LOG = "arm_log.csv"


class ArmLog(api.Source):
    looks_for = f"folders with {LOG}"
    options = (api.Option("arm_log_unit", "rad", "The unit of the joints in the logs.", choices=("rad", "deg")),)

    def find(self, folder: api.Folder) -> Iterable[api.Candidate]:
        if LOG in folder.files:
            # Every task has a run_1, so the id has the task's folder too.
            name = f"{folder.path.parent.name}/{folder.path.name}"
            yield api.Candidate(name, folder.path, partial(prepare, folder))


def prepare(folder: api.Folder, options: Mapping[str, Any]) -> api.Recording:
    log, unit = {LOG: folder.files[LOG]}, options["arm_log_unit"]
    images = {
        f"{camera}/{name}": file
        for camera, inner in folder.folders.items()
        for name, file in inner.listing().files.items()
        if name.endswith(".jpg")
    }
    return api.Recording(files=log | images, side_files=log, shaped_by={"unit": unit}, describe=partial(describe, unit))


def describe(unit: str, paths: dict[str, Path]) -> api.EpisodeSpec:
    try:
        log = pyarrow.csv.read_csv(paths[LOG])
        joints = [name.removesuffix(".pos") for name in log.column_names if name.endswith(".pos")]
        state, action = (np.column_stack([log[f"{joint}.{part}"] for joint in joints]) for part in ("pos", "target"))
        seconds = log["time_s"].to_numpy()
    except (pa.ArrowException, KeyError, ValueError) as error:
        raise api.SourceError(f"{paths[LOG]} is not a log with time_s, *.pos and *.target: {error}") from None
    cameras = sorted({name.partition("/")[0] for name in paths if name != LOG})
    return api.EpisodeSpec(
        timestamps_ns=api.seconds_to_ns(seconds, f"time_s of {paths[LOG]}"),
        streams={api.slug(camera): stream(camera, len(log), paths) for camera in cameras},
        state=state,
        state_vector=api.Vector(f"arm_log/joints-{unit}", joints, [unit] * len(joints)),
        action=action,
        action_vector=api.Vector(f"arm_log/targets-{unit}", joints, [unit] * len(joints)),
        columns={name: log[name] for name in log.column_names if not name.endswith((".pos", ".target", "time_s"))},
        is_robot=True,
    )


def stream(camera: str, rows: int, paths: dict[str, Path]) -> api.StreamSpec:
    def read(row: int) -> bytes:
        path = paths.get(f"{camera}/{row}.jpg")
        return path.read_bytes() if path else b""  # the row of a missing image is marked bad

    return api.StreamSpec(api.ImageFrames(camera, rows, read))
