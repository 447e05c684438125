"""Robot recordings in one exact, fast Zarr + Parquet store.

    epireel.convert(["recordings"], "store")
    store = epireel.open("store")
    store.windows(16)[0]

Only the names in `__all__` and in `epireel.compat` and `epireel.converters.api` are public.
"""

import importlib
from typing import TYPE_CHECKING, Any

from epireel.schema import VERSION
from epireel.schema import errors as _errors
from epireel.schema.errors import EpireelError, ServerError, SourceError, StoreError, UsageError

if TYPE_CHECKING:
    from epireel.checks.run import check
    from epireel.checks.summary import CheckSummary
    from epireel.converters.pipeline.summary import ConvertError, ConvertSummary
    from epireel.converters.pipeline.writer import Writer, writer
    from epireel.converters.recording.episode import LiveEpisode
    from epireel.converters.recording.recorder import Recorder, recorder
    from epireel.converting import convert
    from epireel.edits.columns import add_column
    from epireel.edits.labels import label
    from epireel.edits.removal import remove
    from epireel.edits.shifts import ShiftSummary, shift
    from epireel.export.run import ExportSummary, export
    from epireel.history.differences import diff
    from epireel.history.versions import log, prune, tag, tags
    from epireel.readers.episode import Episode
    from epireel.readers.replay.run import ReplayError, ReplaySummary, replay
    from epireel.readers.replay.tally import RunScore
    from epireel.readers.store import Store, open
    from epireel.readers.stream import Stream
    from epireel.readers.training.normalizer import Normalizer
    from epireel.readers.training.shuffled import Shuffled
    from epireel.readers.training.statistics import load_stats, save_stats
    from epireel.readers.windows.windows import Windows
    from epireel.scoring import ScoreDifference, ScoreSummary, score

__version__ = VERSION
__all__ = [
    "CheckSummary",
    "ConvertError",
    "ConvertSummary",
    "EpireelError",
    "Episode",
    "ExportSummary",
    "LiveEpisode",
    "Normalizer",
    "Recorder",
    "ReplayError",
    "ReplaySummary",
    "RunScore",
    "ScoreDifference",
    "ScoreSummary",
    "ServerError",
    "ShiftSummary",
    "Shuffled",
    "SourceError",
    "Store",
    "StoreError",
    "Stream",
    "UsageError",
    "Windows",
    "Writer",
    "add_column",
    "check",
    "convert",
    "diff",
    "export",
    "label",
    "load_stats",
    "log",
    "open",
    "prune",
    "recorder",
    "remove",
    "replay",
    "save_stats",
    "score",
    "shift",
    "tag",
    "tags",
    "writer",
]

# Loaded on use, so that `import epireel` needs neither NumPy nor Arrow.
_MODULES = {
    "checks.run": ("check",),
    "checks.summary": ("CheckSummary",),
    "converters.pipeline.summary": ("ConvertError", "ConvertSummary"),
    "converters.pipeline.writer": ("Writer", "writer"),
    "converters.recording.episode": ("LiveEpisode",),
    "converters.recording.recorder": ("Recorder", "recorder"),
    "converting": ("convert",),
    "edits.columns": ("add_column",),
    "edits.labels": ("label",),
    "edits.removal": ("remove",),
    "edits.shifts": ("ShiftSummary", "shift"),
    "export.run": ("ExportSummary", "export"),
    "history.differences": ("diff",),
    "history.versions": ("log", "prune", "tag", "tags"),
    "readers.episode": ("Episode",),
    "readers.replay.run": ("ReplayError", "ReplaySummary", "replay"),
    "readers.replay.tally": ("RunScore",),
    "readers.store": ("Store", "open"),
    "readers.stream": ("Stream",),
    "readers.training.statistics": ("load_stats", "save_stats"),
    "readers.training.normalizer": ("Normalizer",),
    "readers.training.shuffled": ("Shuffled",),
    "readers.windows.windows": ("Windows",),
    "scoring": ("ScoreDifference", "ScoreSummary", "score"),
}

# Loading the package `export` binds that name here. Do it now and unbind it, so that the name stays the function's.
importlib.import_module(".export", __name__)
globals().pop("export", None)


def __getattr__(name: str) -> Any:
    if name == "compat":
        return importlib.import_module(".compat", __name__)
    for module, names in _MODULES.items():
        if name in names:
            _errors.require_pyarrow()
            return globals().setdefault(name, getattr(importlib.import_module(f".{module}", __name__), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "compat"]
