"""Small synthetic recordings of every source, in their real formats."""

from collections.abc import Sequence
from pathlib import Path

from epireel.converters.api import Source, installed_sources
from epireel.schema.errors import UsageError, suggest


def write_samples(
    folder: Path, seconds: float = 5.0, size: tuple[int, int] = (240, 320), sources: Sequence[str] = ()
) -> None:
    installed = {
        name: each for name, each in installed_sources().items() if each.write_samples is not Source.write_samples
    }
    chosen = list(dict.fromkeys(sources)) or [name for name, each in installed.items() if each.is_sampled_unasked]
    if unknown := [name for name in chosen if name not in installed]:
        raise UsageError(f"No source {unknown[0]!r} writes samples. {suggest(unknown[0], installed)}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not empty. Give a new folder for the samples.")
    for name in chosen:
        installed[name]().write_samples(folder.absolute(), seconds, size)
