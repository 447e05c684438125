"""What every file of a recording must pass."""

from pathlib import Path

from epireel.converters.formats.paths import SourcePath
from epireel.schema import limits
from epireel.schema.errors import SourceError

LFS_POINTER = b"version https://git-lfs"


def require_content(head: bytes, where: object) -> None:
    if not head:
        raise SourceError(f"{where} is empty. Copy it again.")
    if head.startswith(LFS_POINTER):
        raise SourceError(f"{where} is a Git LFS pointer, not the data. Run `git lfs pull`.")


def require_file(path: Path | SourcePath) -> None:
    """Raise SourceError for a file that is missing, empty or a Git LFS pointer.

    require_file(paths["episode.hdf5"])
    """
    file = as_source_path(path)
    if not file.bucket and not Path(file.key).is_file():
        raise SourceError(f"{path} is missing, or not a regular file.")
    with file.open() as opened:
        require_content(opened.read(len(LFS_POINTER)), path)


def as_source_path(path: Path | SourcePath) -> SourcePath:
    return path if isinstance(path, SourcePath) else SourcePath(str(path))


def require_rows(count: int, where: object) -> None:
    if count == 0:
        raise SourceError(f"{where} holds no frames.")
    if count > limits.ROWS:
        raise SourceError(f"{where} has {count:,} rows, over the limit of {limits.ROWS:,}.")


def require_picture_size(height: int, width: int, where: object) -> None:
    if not 0 < min(height, width) <= max(height, width) <= limits.PICTURE_SIDE:
        raise SourceError(f"{where} has {height}x{width} pictures. The limit is {limits.PICTURE_SIDE} pixels a side.")
