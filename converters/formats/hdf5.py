"""HDF5 files: their own datasets, read within limits, and one group as a part of a file that episodes share.

    with hdf5.opened(file) as content:
        is_aloha = hdf5.dataset(content, "observations/qpos") is not None

An external link, a virtual dataset and external storage all name other files. None of them is followed here, not even
by way of a soft link.

To open a file, it has `opened`, `open_file` and `explaining_errors`. To look around: `member`, `dataset`, `group`,
`walk`, `attributes`, `contents` and `Contents`. To read: `read`, `row_reader`, `is_written`, `fits_a_column` and
`WIDEST_COLUMN`. For a file of many episodes: `group_part` and `read_part`.
"""

# h5py is imported inside functions, since every command that lists the sources imports this module.
import json
import math
import posixpath
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from epireel.converters.formats.hdf5_bytes import Hdf5Bytes
from epireel.converters.formats.parts import Hash, Part, remembered
from epireel.converters.formats.paths import SourcePath, as_source_path, require_file
from epireel.schema import jsontext, limits
from epireel.schema.errors import SourceError
from epireel.schema.spans import Array

WIDEST_COLUMN = 4096
"""Numbers in a row."""

_BLOCK_BYTES, _MOST_BLOCK_BYTES, _MOST_CHUNK_BYTES = 8 << 20, 128 << 20, 1 << 30
_RAGGED_ROWS = 64
_VARIABLE_LENGTH = 9
_MOST_MEMBERS, _MOST_SOFT_LINKS = 100_000, 16
_MOST_NAMES = 16
"""On average, for one dataset of a group. Each name is copied."""
_DATASETS, _CONTEXT = "datasets", "context"


@contextmanager
def explaining_errors(where: object) -> Iterator[None]:
    """h5py reports damage with many of Python's own errors. They become a SourceError that names `where`."""
    try:
        yield
    except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError, MemoryError) as error:
        cause = error.args[-1] if error.args else type(error).__name__
        raise SourceError(f"{where} is not a readable HDF5 file: {cause}") from None


def open_file(path: Path | SourcePath) -> Any:
    """An `h5py.File`. It closes with its last dataset, so streams may hold those until they are written."""
    import h5py

    with explaining_errors(path):
        require_file(path)
        return h5py.File(Hdf5Bytes(as_source_path(path)), "r")


@contextmanager
def opened(path: Path | SourcePath) -> Iterator[Any]:
    """`open_file` for a look, with its errors explained. Of a file on a server, only what is read is fetched."""
    with explaining_errors(path), open_file(path) as file:
        yield file


def member(parent: Any, path: str) -> Any:
    """The group or dataset at that path. None if there is none, or if its content is in another file."""
    import h5py

    item, steps, soft_links = parent, path.split("/"), 0
    while steps:
        if (name := steps.pop(0)) in ("", "."):
            continue
        link = item.get(name, getlink=True) if isinstance(item, h5py.Group) else None
        if isinstance(link, h5py.HardLink):
            item = item[name]
        elif isinstance(link, h5py.SoftLink) and (soft_links := soft_links + 1) <= _MOST_SOFT_LINKS:
            item, steps = item["/"] if link.path.startswith("/") else item, [*link.path.split("/"), *steps]
        else:
            return None
    is_own = isinstance(item, h5py.Dataset) and not item.is_virtual and not item.external
    if is_own:
        _require_sound_type(item.id, path)
    return item if is_own or isinstance(item, h5py.Group) else None


def _require_sound_type(identifier: Any, name: object) -> None:
    """A type of variable length is a sequence (0) or a text (1). HDF5 crashes when it reads one of another kind."""
    type_class, kind = (byte & 15 for byte in identifier.get_type().encode()[2:4])
    if type_class == _VARIABLE_LENGTH and kind > 1:
        raise OSError(f"the type of {name} is damaged")


def dataset(parent: Any, path: str) -> Any:
    """`member`, if that is a dataset."""
    import h5py

    return item if isinstance(item := member(parent, path), h5py.Dataset) else None


def group(parent: Any, path: str) -> Any:
    """`member`, if that is a group."""
    import h5py

    return item if isinstance(item := member(parent, path), h5py.Group) else None


def walk(top: Any, where: object) -> Iterator[tuple[str, Any]]:
    """Each dataset at any depth, with its path from `top`. A member that cannot be followed comes with None."""
    import h5py

    waiting, count = deque([("", top, [top])]), 0
    while waiting:
        above, parent, ancestors = waiting.popleft()
        for name in parent:
            if (count := count + 1) > _MOST_MEMBERS:
                raise SourceError(f"{where} has over {_MOST_MEMBERS:,} groups and datasets, which is the limit.")
            # h5py gives a name that is not UTF-8 as bytes.
            path, item = above + jsontext.strict(name), member(parent, name) if isinstance(name, str) else None
            if not isinstance(item, h5py.Group):
                yield path, item
            elif item not in ancestors:
                waiting.append((f"{path}/", item, [*ancestors, item]))


def attributes(item: Any) -> dict[str, Any]:
    """As JSON values. One of a type that NumPy lacks is left to the file's wrapper."""
    found = {}
    for name in item.attrs:
        _require_sound_type(item.attrs.get_id(name), name)
        with suppress(TypeError):
            found[name] = item.attrs[name]
    return dict(jsontext.strict(found))


@dataclass
class Contents:
    """What a file holds, or one group of it.

    Args:
        datasets: by their paths.
        attributes: its own, and those that it inherits from the groups above.
        not_followed: the paths of links that lead out of the file, or nowhere.
        context: for a `group_part`, what its `context_of` gave.
    """

    datasets: dict[str, Any]
    attributes: dict[str, Any]
    not_followed: list[str]
    context: dict[str, Any] = field(default_factory=dict)


def contents(top: Any, where: object) -> Contents:
    """Of a file or a group."""
    found = dict(walk(top, where))
    datasets = {path: item for path, item in sorted(found.items()) if item is not None}
    return Contents(datasets, attributes(top), sorted(found.keys() - datasets.keys()))


def fits_a_column(dataset: Any, rows: int) -> bool:
    """Whether it has numbers for each row, and is within the limits."""
    is_small = 0 < (dataset.size or 0) <= rows * WIDEST_COLUMN and dataset.nbytes <= limits.TABLE_BYTES
    return bool(is_small and dataset.shape[:1] == (rows,) and dataset.dtype.kind in "fiub")


def is_written(dataset: Any) -> bool:
    """False if the file lacks some of its values. HDF5 gives zeros for those, however large the declared size."""
    if not dataset.chunks:
        return bool(dataset.id.get_storage_size() or not dataset.size)
    needed = math.prod(-(-length // chunk) for length, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    return bool(dataset.id.get_num_chunks() >= needed)


def read(dataset: Any, where: object, rows: slice | tuple[()] = ()) -> Array:
    """All of its values, or these rows. `where` names the dataset."""
    if dataset.chunks and math.prod(dataset.chunks) * dataset.dtype.itemsize > _MOST_CHUNK_BYTES:
        raise _large_chunks_error(where)
    with _explaining_a_read(dataset, where):
        return np.asarray(dataset[rows])


def _large_chunks_error(where: object) -> SourceError:
    return SourceError(f"{where} has chunks over the limit of {_MOST_CHUNK_BYTES >> 30} GiB.")


@contextmanager
def _explaining_a_read(dataset: Any, where: object) -> Iterator[None]:
    import h5py

    try:
        yield
    except (OSError, RuntimeError, ValueError, OverflowError, MemoryError) as error:
        settings = dataset.id.get_create_plist()
        filters = [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]
        if lacking := [each for each in filters if not h5py.h5z.filter_avail(each)]:
            raise SourceError(
                f"{where} is compressed with filter {lacking[0]}, which HDF5 lacks. Install hdf5plugin, and set "
                "HDF5_PLUGIN_PATH to its folder of plugins."
            ) from None
        raise SourceError(f"{where} cannot be read: {error}") from None


def row_reader(dataset: Any, where: object) -> Callable[[int], Array]:
    """Reads in blocks, since h5py is slow row by row and a whole dataset may be large."""
    length = _block_rows(dataset)

    @lru_cache(1)
    def block(number: int) -> Array:
        return read(dataset, where, slice(number * length, (number + 1) * length))

    return lambda row: np.asarray(block(row // length)[row % length])


def _block_rows(dataset: Any) -> int:
    """Whole chunks where those fit, since HDF5 unpacks a chunk again for each read of it."""
    if dataset.dtype.hasobject:
        return _RAGGED_ROWS
    row_bytes = max(1, math.prod((dataset.shape or ())[1:]) * dataset.dtype.itemsize)
    step = dataset.chunks[0] if dataset.chunks else 1
    return int(max(1, min(max(1, _BLOCK_BYTES // row_bytes // step) * step, _MOST_BLOCK_BYTES // row_bytes)))


def group_part(file: SourcePath, name: str, context_of: Callable[[Any, str], dict[str, Any]]) -> Part:
    """One group of a file that holds many episodes. Only that group is fetched and hashed. `read_part` opens it.

    `context_of` gets the open file and the group's name, and gives what else describes the episode, as JSON values.
    """
    return Part((file,), partial(_cut, file, name, context_of), name)


def read_part(path: Path) -> Contents:
    """The share that a `group_part` has written."""
    file = open_file(path)
    return Contents(contents(file[_DATASETS], path).datasets, **json.loads(file[_CONTEXT][()]))


def _cut(
    file: SourcePath, name: str, context_of: Callable[[Any, str], dict[str, Any]], out: Path, hash_of: Hash
) -> None:
    import h5py

    where = f"{name} of {file}"
    shared = remembered("hdf5", file.version, partial(open_file, file))
    with explaining_errors(where):
        if (top := group(shared, name)) is None:
            raise SourceError(f"{where} is not a group of that file. Links to other files are not followed.")
        found, inherited = contents(top, where), dict[str, Any]()
        if sum(each.id.get_storage_size() for each in found.datasets.values()) > _MOST_NAMES * file.status().size:
            raise SourceError(f"{where} declares far more data than the file has.")
        for above in ("", posixpath.dirname(name)):
            inherited |= attributes(group(shared, above))
        # These count the file's episodes, and would change each of them when another is added.
        inherited = {key: value for key, value in inherited.items() if key not in ("total", "num_demos")}
        facts = {"attributes": inherited | found.attributes, "not_followed": found.not_followed}
        text = json.dumps(facts | {"context": context_of(shared, name)}, sort_keys=True)
        hash_of(text.encode())
        with h5py.File(out, "w", locking=False) as part:
            part[_CONTEXT], copies = text, part.create_group(_DATASETS)
            for path, each in found.datasets.items():
                hash_of(json.dumps([path, each.shape, each.dtype.str]).encode())
                copy = _copy_chunks if each.chunks and not each.dtype.hasobject else _copy_values
                copy(each, copies, path, f"{path} in {where}", hash_of)


# HDF5 can copy a dataset itself, but then crashes if a read fails.
def _copy_chunks(dataset: Any, parent: Any, path: str, where: str, hash_of: Hash) -> None:
    """Without unpacking them, so that the work is bounded by the file's size, whatever sizes it declares."""
    import h5py

    settings, chunks = dataset.id.get_create_plist(), list[Any]()
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_INCR)
    with _explaining_a_read(dataset, where):
        copy = h5py.h5d.create(parent.id, None, dataset.id.get_type().copy(), dataset.id.get_space(), settings)
        parent[path] = h5py.Dataset(copy)
        dataset.id.chunk_iter(chunks.append)
        for chunk in sorted(chunks, key=lambda chunk: chunk.chunk_offset):
            if chunk.size > _MOST_CHUNK_BYTES:
                raise _large_chunks_error(where)
            skipped_filters, content = dataset.id.read_direct_chunk(chunk.chunk_offset)
            copy.write_direct_chunk(chunk.chunk_offset, content, skipped_filters)
            hash_of(repr(chunk.chunk_offset).encode() + content)


def _copy_values(dataset: Any, parent: Any, path: str, where: str, hash_of: Hash) -> None:
    fill = dataset.fillvalue if dataset.dtype.kind in "fiu" else None
    copy, length = parent.create_dataset(path, dataset.shape, dataset.dtype, fillvalue=fill), _block_rows(dataset)
    if (
        not dataset.size
        or not dataset.id.get_storage_size()
        or (dataset.dtype.hasobject and dataset.size > limits.ROWS)
    ):
        return
    for start in range(0, len(dataset) if dataset.shape else 1, length):
        block = read(dataset, where, rows := slice(start, start + length) if dataset.shape else ())
        if not dataset.dtype.hasobject:
            copy[rows] = block
            hash_of(block.tobytes())
            continue
        for place in np.ndindex(block.shape if dataset.shape else ()):
            item = copy[(start + place[0], *place[1:]) if place else ()] = block[place] if place else dataset[()]
            is_plain = isinstance(item, np.ndarray) and not item.dtype.hasobject
            content = item.tobytes() if is_plain else json.dumps(jsontext.strict(item)).encode()
            hash_of(len(content).to_bytes(8, "little") + content)
