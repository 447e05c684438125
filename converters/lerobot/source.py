"""Finds LeRobot datasets. The code that reads them is loaded only once there is one."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from epireel.converters.api import (
    Candidate,
    Folder,
    Original,
    PlainEpisode,
    SharedFile,
    Source,
    SourceError,
    SourcePath,
    read_json_object,
)

_OWN_MEMBERS = {"codebase_version", "data_path", "video_path"}


class LeRobot(Source):
    """LeRobot datasets of versions 2.0, 2.1 and 3.0, including GR00T's.

    It finds folders with `meta/info.json`. Ids are `lerobot/<dataset>/episode_000028`, where `<dataset>` is the name
    of the folder or Hub repository. On the Hub, a dataset is read at its version's tag. Export restores the original
    keys.

    - Streams: `observation.images.cam_high` becomes `cam_high`. Video packets, JPEGs and PNGs are copied.
      `"is_tactile": true` makes a tactile stream.
    - Depth, in millimetres: 16-bit pictures with `is_depth_map`, a `depth_unit`, or `depth` or `distance` in the key.
      Others have the kind `grey16`. In 12-bit video, no reading gives `depth_min`, not 0. Float images are rounded,
      and kept in the signal `<stream>_originals`.
    - `state` and `action`: from `observation.state` and `action`, named by `meta/modality.json` or `names`. If they
      are not float32, the columns `observation.state` and `raw_action` keep the exact values. Without those keys, a
      lone one in a usual spelling is taken, such as `state` or `actions`, and stays a column too. If there are several,
      the summary has the flags that choose. Datasets share a state space only if they name the same `robot_type` and
      the same values.
    - Columns: every other feature, with `raw_` in front if the store uses that name. `subtask_index` also gives the
      text column `subtask`.
    - Task: from each row's `task_index`. The catalog has the first.
    - Outcome: from `next.success`, if it exists.
    - Side files: `meta/`, the README and the licence. The dataset's statistics are kept, and never used.

    Row i shows frame i if an episode has as many frames as rows. Otherwise they are paired by time. For a shared
    video, the times in the episode list are checked against the file's length and keyframes. A row is marked bad for
    these reasons:

    - `<stream>_gap`, `<stream>_ended`: it has no frame.
    - `<stream>_lost`: its image is broken.
    - `doubtful_pairing:<stream>`: the picture may belong to another row. Frames and rows differ in number by over
      two, a shared video is longer or shorter than the list says, or two episodes claim the same frames. A note gives
      the cause. If the pictures fit, use `epireel label --dismiss`.

    Of a partial download, the episodes that are there convert. An episode with a missing file, a broken entry or a
    wrong length fails by name, and the others convert. When episodes are appended, the earlier ones are skipped.
    Wrong totals, splits and camera shapes are ignored. Sound and stray files are listed in the record's `not_kept`.

    Refused are version 1, Lance storage, a dataset without any of its videos, images that are only paths, colour
    images of over 8 bits, and path templates that leave the dataset or fit its files in two ways.

    This source is tested with four public datasets, and with image and depth features from generated ones only.
    """

    looks_for = "a dataset's own folder, with meta/info.json of version 2.0, 2.1 or 3.0"
    revisions = ("v3.0", "v2.1", "v2.0")  # LeRobot reads a dataset at its version's tag, not at main

    def find(self, folder: Folder) -> Iterable[Candidate | str]:
        if folder.partial or (found := _read_info(folder)) is None:
            return
        from epireel.converters.lerobot.recordings import candidates

        yield from candidates(folder, *found)

    def read_plainly(self, original: Original, paths: dict[str, Path]) -> PlainEpisode:
        from epireel.converters.lerobot import reference

        return reference.read(original, paths)

    def shared_files(self, originals: list[Original]) -> Iterable[SharedFile]:
        from epireel.converters.lerobot import reference

        return reference.shared_files(originals)

    def write_samples(self, folder: Path, seconds: float, size: tuple[int, int]) -> None:
        from epireel.converters.lerobot import sample

        sample.write_samples(folder, seconds, size)


def _read_info(folder: Folder) -> tuple[SourcePath, dict[str, Any]] | None:
    """Other programs have a meta/info.json too. One that cannot be read is reported if the layout is LeRobot's."""
    meta = folder.folders["meta"].listing() if "meta" in folder.folders else Folder(folder.path, {}, {})
    any_case = (file for name, file in meta.files.items() if name.lower() == "info.json")
    file = meta.files.get("info.json") or next(any_case, None)
    has_list = "episodes" in meta.folders or "episodes.jsonl" in meta.files
    try:
        content = read_json_object(file) if file else None
    except SourceError:
        if has_list:
            raise
        return None
    members = set(content or ())
    if file and content is not None and (has_list or _OWN_MEMBERS & members or {"features", "fps"} <= members):
        return file, content
    if "meta_data" in folder.folders and "info.json" in folder.folders["meta_data"].listing().files:
        raise SourceError(f"{folder.path} has LeRobot's format v1. epireel reads v2.0, v2.1 and v3.0.")
    return None
