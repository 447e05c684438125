"""Robot recordings in one exact, fast Zarr + Parquet store.

    epireel.convert(["recordings"], "store")
    store = epireel.open("store")
    store.windows(16)[0]

Only the names in `__all__` and in `epireel.compat` are public.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .schema import VERSION
from .schema.errors import EpireelError, ServerError, SourceError, StoreError, UsageError

if TYPE_CHECKING:
    from .conversion import convert
    from .converters.summary import ConvertError, ConvertSummary
    from .labelling import label
    from .readers.episode import Episode
    from .readers.replay.run import replay
    from .readers.replay.summary import ReplayError, ReplaySummary
    from .readers.store import Store, open
    from .readers.stream import Stream
    from .readers.training.shuffled import Shuffled
    from .readers.windows import Windows

__version__ = VERSION
__all__ = [
    "ConvertError",
    "ConvertSummary",
    "EpireelError",
    "Episode",
    "ReplayError",
    "ReplaySummary",
    "ServerError",
    "Shuffled",
    "SourceError",
    "Store",
    "StoreError",
    "Stream",
    "UsageError",
    "Windows",
    "convert",
    "label",
    "open",
    "replay",
]

# Loaded on use, so that `import epireel` needs neither NumPy nor Arrow.
_MODULES = {
    "conversion": ("convert",),
    "converters.summary": ("ConvertError", "ConvertSummary"),
    "labelling": ("label",),
    "readers.episode": ("Episode",),
    "readers.replay.run": ("replay",),
    "readers.replay.summary": ("ReplayError", "ReplaySummary"),
    "readers.store": ("Store", "open"),
    "readers.stream": ("Stream",),
    "readers.training.shuffled": ("Shuffled",),
    "readers.windows": ("Windows",),
}


def __getattr__(name: str) -> Any:
    if name == "compat":
        return importlib.import_module(".compat", __name__)
    for module, names in _MODULES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f".{module}", __name__), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "compat"]
