"""The list of sources. A new one is a package with `finder`, `plain` and `sample` modules, and its name here."""

import importlib
from types import ModuleType

from .writing.spec import Finder

SOURCES = ("karma", "react", "ph2d")


def part_of(source: str, part: str) -> ModuleType:
    return importlib.import_module(f".{source}.{part}", __package__)


def new_finders() -> list[Finder]:
    return [part_of(source, "source").SourceFinder() for source in SOURCES]
