"""What a store, an episode, a stream and windows show in a notebook."""

from collections import Counter
from typing import Any

import numpy as np

from epireel.common.text import counted
from epireel.display.overview import bad_frames_by_reason, stream_counts, totals
from epireel.display.templating import notebook_html
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.readers.windows.outputs import FIELD
from epireel.readers.windows.window_set import Windows
from epireel.schema.errors import StoreError

_THUMBNAIL = (96, 128)
_STREAM_FRAMES = 6


def store_html(store: Store) -> str:
    """From the catalog alone, and the same size however many episodes there are."""
    table, title = store.catalog, store.name + (f" ({store.part} rows only)" if store.part else "")
    streams = Counter({(name, kind, f"{h}x{w}"): n for (name, kind, (h, w, *_)), n in stream_counts(table).items()})
    reasons = Counter({(reason,): rows for reason, rows in bad_frames_by_reason(table).items()} if len(store) else {})
    return notebook_html("store", title, "Store", catalog=table, totals=totals(table), streams=streams, reasons=reasons)


def episode_html(data: Episode) -> str:
    streams = [name for name, key in data.key_info.items() if key.is_picture]
    keys = [[name, key.kind, (data.frames, *key.shape), key.dtype, key.space] for name, key in data.key_info.items()]
    return notebook_html("episode", data.id, "Episode", data=data, keys=keys, **_from_files(data, streams, 1))


def stream_html(data: Episode, name: str) -> str:
    files = _from_files(data, [name], _STREAM_FRAMES)
    return notebook_html("stream", f"{name} of {data.id}", "Stream", data=data, stream=name, **files)


def _from_files(data: Episode, streams: list[str], count: int) -> dict[str, Any]:
    """What the catalog cannot give. Damage is shown, not raised."""
    from epireel.display.previews import evenly_spaced, filmstrip, small_frames  # a store's summary needs no decoder

    rows = evenly_spaced(data.frames, count)
    try:
        strips = {name: filmstrip(small_frames(data, name, rows, _THUMBNAIL), rows) for name in streams}
        return {"strips": strips, "record": data.record, "error": None}
    except StoreError as error:
        return {"error": error}


def windows_html(windows: Windows) -> str:
    spec, counts = windows.spec, np.diff(windows.episode_bounds())
    title = f"{len(windows):,} from {counted(int((counts > 0).sum()), 'episode')}"
    keys = []
    for output in spec.outputs:
        key, shape = output.key, (len(spec.rows_of(output)), *output.key.shape)
        kind_and_shape = ("catalog field", None) if key.kind == FIELD else (key.kind, shape)
        keys.append([output.name, *kind_and_shape, key.dtype, ", ".join(output.masks.values())])
    windowless = windows.store.catalog["id"].filter(counts == 0)
    return notebook_html("windows", title, "Windows", spec=spec, keys=keys, windowless=windowless)
