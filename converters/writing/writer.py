"""The one writer: a described episode into data files under a fresh revision. It commits nothing."""

from contextlib import suppress
from typing import Any

import msgspec

from epireel.converters.writing.draft import Draft
from epireel.converters.writing.spec import Options
from epireel.converters.writing.streams import write_stream
from epireel.schema import FORMAT_VERSION, VERSION, columns, layout, spans
from epireel.schema.errors import SourceError, StoreError
from epireel.schema.record import Description, FileSum, Fingerprint, Key, Labels, Record, StoredStream
from epireel.schema.storage import Storage
from epireel.schema.video.chunk import BLOSC, PNG, Coding

# MERGED from requirements.py: What an older reader would get wrong about a new episode, so that it refuses the
# episode instead.


def requirements(description: Description, keys: list[Key], codings: list[Coding]) -> list[str]:
    uses = {
        "depth_table": any(coding.depth_table for coding in codings),
        "grey16": any(key.kind == "grey16" for key in keys),
        "mirrored": any(coding.mirrored for coding in codings),
        # It would decode the next video with the sets that this one left in its decoder.
        "parameter_sets": any(coding.parameters_vary for coding in codings),
        "png": any(coding.codec == PNG for coding in codings),
        "task_spans": bool(description.task_spans),
    }
    return [name for name, is_used in uses.items() if is_used]


# MERGED from writer.py: The one writer: a described episode into data files under a fresh revision. It commits
# nothing.


ZARR_GROUP = b'{"zarr_format": 3, "node_type": "group", "attributes": {}}\n'


def write_episode(
    storage: Storage,
    run: str,
    episode_id: str,
    draft: Draft,
    options: Options,
    fingerprint: Fingerprint,
) -> Record:
    """Without labels."""
    revision = layout.new_revision(episode_id, run)
    arrays, table_path = f"{layout.ARRAYS}/{revision}", f"{layout.TABLES}/{revision}.parquet"
    signals = {name: f"{layout.SIGNALS}/{revision}/{name}.parquet" for name in draft.signals}
    files: dict[str, FileSum] = {}

    def put(path: str, data: bytes) -> None:
        storage.create(path, data)
        files[path] = FileSum(len(data), layout.checksum(data))

    description = _resized(draft.description, options.resize)
    try:
        put(f"{arrays}/zarr.json", ZARR_GROUP)
        streams = {
            name: write_stream(put, f"{arrays}/{name}", stream, options, description.fps)
            for name, stream in draft.streams.items()
        }
        put(table_path, columns.encode_table(columns.with_mask(draft.table, description.findings)))
        for name, path in signals.items():
            put(path, columns.encode_table(draft.signals[name]))
    except Exception:
        # The sweep would get them too, but a full disk needs the room for the next episode.
        for path in (arrays, table_path, f"{layout.SIGNALS}/{revision}"):
            with suppress(StoreError):
                storage.delete(path)
        raise
    return Record(
        **msgspec.structs.asdict(description),
        format_version=FORMAT_VERSION,
        writer=f"epireel {VERSION}",
        requires=requirements(
            description, [key for key, _, _ in streams.values()], [coding for _, _, coding in streams.values()]
        ),
        id=episode_id,
        frames=len(draft.table),
        profile=_profile(options, [stored for _, stored, _ in streams.values()]),
        options=options.recorded(),
        fingerprint=fingerprint,
        labels=Labels(),
        keys={name: key for name, (key, _, _) in streams.items()} | draft.keys,
        streams={name: stored for name, (_, stored, _) in streams.items()},
        no_action=spans.as_pairs(spans.runs(~draft.table["action_valid"].to_numpy())),
        arrays=arrays,
        table=table_path,
        signals=signals,
        files=files,
    )


def _profile(options: Options, streams: list[StoredStream]) -> str:
    """Copying a lossy store's chunks does not make them exact."""
    if options.profile != "exact" or not any(stream.lossy for stream in streams):
        return options.profile
    return "raw" if all(stream.codec == BLOSC for stream in streams) else "seek"


def _resized(description: Description, size: tuple[int, int] | None) -> Description:
    if size is None:
        return description
    decisions = description.decisions | {"resize": {"height": size[0], "width": size[1], "depth": "nearest"}}
    return msgspec.structs.replace(
        description, calibration=_scaled(description.calibration, description.intrinsics, *size), decisions=decisions
    )


def _scaled(value: Any, names: list[str], height: int, width: int) -> Any:
    """The calibration, with every set of intrinsics in it scaled. Pixel centres lie at whole coordinates."""
    if isinstance(value, list):
        return [_scaled(item, names, height, width) for item in value]
    if not isinstance(value, dict) or not names:
        return value
    if not value.keys() >= set(names):
        return {key: _scaled(item, names, height, width) for key, item in value.items()}
    try:
        focal_x, focal_y, centre_x, centre_y, old_width, old_height = (value[name] for name in names)
        across, down = width / old_width, height / old_height
        centre = (centre_x + 0.5) * across - 0.5, (centre_y + 0.5) * down - 0.5
        return value | dict(zip(names, (focal_x * across, focal_y * down, *centre, width, height), strict=True))
    except (TypeError, ValueError, ZeroDivisionError):
        raise SourceError(f"The calibration's intrinsics cannot be scaled: {value}.") from None
