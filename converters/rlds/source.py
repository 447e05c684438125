"""Finds RLDS datasets, and makes a recording of each record in the shards that are there."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epireel.converters.api import (
    Candidate,
    Folder,
    Original,
    Part,
    PlainEpisode,
    Recording,
    SharedFile,
    Source,
    SourceError,
    SourcePath,
)
from epireel.converters.rlds.dataset import FEATURES, INFO, SHARD_LIKE, Dataset, read_index
from epireel.converters.rlds.shards import Shard

if TYPE_CHECKING:  # only a run that finds a dataset loads these
    from epireel.converters.rlds.describe import Episode
    from epireel.converters.rlds.features import Feature

_VERSION = re.compile(r"\d{1,9}\.\d{1,9}\.\d{1,9}")
_SIDE_FILE = re.compile(r"(?i).*\.(json|txt|md|bib|ya?ml)|(licen[cs]e|readme|citation)[^.]*")
_MOST_NAMED = 5


class Rlds(Source):
    """RLDS datasets in TFRecord shards, such as Open X-Embodiment, DROID and LIBERO. TensorFlow is not needed.

    It finds folders whose `features.json` has `steps`. Ids are `rlds/<dataset>/<split>/episode_000000`, with the name
    and any configuration from `dataset_info.json`. Episodes are numbered through all shards of their split, so more
    shards can be added later, and a notice says how many are absent. SRC may be one shard. Of several versions of a
    dataset, the newest is read. RLDS states no rate, so give `--recorded-fps`.

    - Streams: `observation/image` becomes `image`. JPEGs and PNGs are copied. `uint8` tensors of (H, W, 3) are
      stored without loss, from 16 pixels a side.
    - Depth, in millimetres: 16-bit PNGs and (H, W) tensors with `depth` or `distance` in the key.
      Other 16-bit pictures have the kind `grey16`. Floats are taken as metres, or as millimetres if most are over 65.
      They are rounded, and their bytes are kept in the signal `<stream>_originals`.
    - `state` and `action`: from `observation/state` and `action`, where those are vectors. If they are not float32, the
      columns `observation/state` and `raw_action` keep the exact values. A step with `is_last` has no valid action,
      under a mapping too. Its numbers stay in the signal `source_rows`.
    - Columns: every other feature of a step, by its key, such as `action/world_vector`. `--state` and `--action` join
      them. Floats have 32 bits whatever their declared type, unless their encoding is `bytes` or `zlib`.
    - Task: the first that is not empty of `language_instruction`, `natural_language_instruction`, `instruction`,
      `language_instruction_2`, `language_instruction_3`, `episode_language_instruction`, `task_description` and `task`,
      at any depth. If it changes, each row keeps its own.
    - Metadata: the features outside `steps` are the record's `source_metadata`. Those that are binary or over 16 KiB
      are in the signal `episode_metadata`. A flag `success` gives the outcome.
    - Splits other than `train` are held out.
    - Side files: the JSON and text files beside the shards.

    A row is marked bad for these reasons:

    - `<stream>_lost`: its JPEG or PNG is empty, broken or of another size. The row shows the nearest good one.
    - `invalid`: the episode has RLDS's flag of that name.
    - `state_not_finite`: a value is NaN or infinite.

    Each record's checksum is checked. A record fails alone if it is damaged, does not fit `features.json`, or has a
    broken float image. Data that the file does not describe is listed in the record's `not_kept`. ArrayRecord, Riegeli
    and gzipped shards are refused.

    This source is tested with real Bridge data, and with generated values for the features of other datasets.
    """

    looks_for = "a dataset's folder, with features.json and <name>-<split>.tfrecord-* shards"

    def find(self, folder: Folder) -> Iterable[Candidate | str]:
        if not folder.partial:
            yield from _drop_older_versions(folder)
            yield from _find(folder)
        elif SHARD_LIKE.search(name := next(iter(folder.files))):
            yield from _find(folder.path.listing(), only=name)

    def read_plainly(self, original: Original, paths: dict[str, Path]) -> PlainEpisode:
        from epireel.converters.rlds import reference

        return reference.read(original, paths)

    def shared_files(self, originals: list[Original]) -> Iterable[SharedFile]:
        from epireel.converters.rlds import reference

        return reference.shared_files(originals)

    def write_samples(self, folder: Path, seconds: float, size: tuple[int, int]) -> None:
        from epireel.converters.rlds import sample

        sample.write_samples(folder, seconds, size)


def _drop_older_versions(folder: Folder) -> Iterator[str]:
    """They would get the same ids. TensorFlow Datasets takes the newest too."""
    names = sorted(filter(_VERSION.fullmatch, folder.folders), key=lambda name: [*map(int, name.split("."))])
    listings = {name: folder.folders[name].listing().files for name in names} if len(names) > 1 else {}
    usable = [name for name, files in listings.items() if FEATURES in files and any(".tfrecord" in n for n in files)]
    for name in usable[:-1]:
        older = folder.folders.pop(name)
        yield f"{folder.path} is read at version {usable[-1]}. For {name}, give {older} with an --id-prefix."


def _find(folder: Folder, only: str | None = None) -> Iterator[Candidate | str]:
    """`only` is the name of the shard that SRC names."""
    if not (features := _features_in(folder)):
        return
    from epireel.converters.rlds.describe import Episode

    dataset = Dataset(folder, read_index(folder, INFO))
    digest = hashlib.sha256(json.dumps(list(map(astuple, features))).encode()).hexdigest()
    side_files = {name: file for name, file in folder.files.items() if _SIDE_FILE.fullmatch(name)}
    side_files = {name: side_files[name] for name in sorted(side_files, key=lambda name: name not in (FEATURES, INFO))}
    for split in dataset.splits:
        episode = Episode(dataset.name, split.name, len(dataset.splits) > 1, features)
        for first, shard in split.shards.items():
            for number in range(shard.count if only in (None, shard.file.name) else 0):
                yield Candidate(
                    f"{dataset.name}/{split.name}/episode_{first + number:06d}",
                    shard.file.parent / f"{shard.file.name}#{number}",
                    partial(_prepare, episode, digest, side_files, shard, number),
                )
    if faults := [fault for fault in dataset.faults if only is None or only in fault]:
        more = f" {len(faults) - _MOST_NAMED:,} more have faults." if len(faults) > _MOST_NAMED else ""
        raise SourceError(" ".join(faults[:_MOST_NAMED]) + more)
    if not any(split.shards for split in dataset.splits):
        other = next((name for name in dataset.strays if ".tfrecord" not in name), None)
        cause = f"{other} is in another format" if other else f"no file is named as {INFO} says"
        raise SourceError(f"{folder.path} describes an RLDS dataset, but has no TFRecord shards of it: {cause}.")
    if only is None:
        if absent := [split.absence for split in dataset.splits if split.absence]:
            more = f"; and parts of {len(absent) - _MOST_NAMED:,} more splits" if len(absent) > _MOST_NAMED else ""
            yield f"{folder.path}: {'; '.join(absent[:_MOST_NAMED])}{more}."
        if dataset.strays:
            others = f" (and {len(dataset.strays) - 1:,} more)" if dataset.strays[1:] else ""
            yield f"{folder.path / dataset.strays[0]}{others} is no shard of the dataset's splits, and is left out."


def _features_in(folder: Folder) -> tuple["Feature", ...]:
    """Empty unless it is an RLDS dataset. Other programs have a features.json too."""
    has_shards = any(map(SHARD_LIKE.search, folder.files))
    if not has_shards and not {FEATURES, INFO} <= folder.files.keys():
        return ()
    from epireel.converters.rlds.features import parse_features

    try:
        content = read_index(folder, FEATURES)
        features = () if content is None else parse_features(content, folder.path / FEATURES)
    except SourceError:
        if has_shards:
            raise
        return ()
    if content is None and INFO in folder.files:
        raise SourceError(f"{folder.path} lacks {FEATURES}, which says what its shards hold. Copy that file too.")
    return features if any(feature.is_of_steps for feature in features) else ()


def _prepare(
    episode: "Episode",
    features: str,
    side_files: dict[str, SourcePath],
    shard: Shard,
    number: int,
    options: Mapping[str, Any],
) -> Recording:
    """`features` is a digest of them, which their descriptions do not change."""
    from epireel.converters.rlds.describe import RECORD, describe

    return Recording(
        parts={RECORD: Part((shard.file,), partial(shard.cut, number), {"record": number, "of": shard.count})},
        side_files=side_files,
        lacks_a_rate=True,
        shaped_by={"features": features, "split": episode.split},
        describe=partial(describe, episode, f"Record {number} of {shard.file}"),
    )
