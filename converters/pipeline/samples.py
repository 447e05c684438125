"""Small synthetic recordings of every source, in their real formats."""

from pathlib import Path

from ...schema.errors import UsageError
from ..api import installed_sources


def write_samples(folder: Path, seconds: float = 5.0, size: tuple[int, int] = (240, 320)) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not empty. Give a new folder for the samples.")
    for source in installed_sources().values():
        source().write_samples(folder.absolute(), seconds, size)
