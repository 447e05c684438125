"""What the installed sources offer besides recordings: their options, and small samples in their real formats."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from epireel.converters.api import Option, Source, installed_sources
from epireel.schema.errors import UsageError, suggest


def declared() -> dict[str, tuple[str, Option]]:
    """By name, each option with the names of its sources, in words."""
    options = [option for source in installed_sources().values() for option in source.options]
    return {option.name: (" and ".join(_sources_with(option)), option) for option in options}


def _sources_with(option: Option) -> list[str]:
    return [name for name, source in installed_sources().items() if option in source.options]


def has_plug_ins() -> bool:
    return not all(source.__module__.startswith("epireel.") for source in installed_sources().values())


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """A value for every option."""
    options = {name: option for name, (_, option) in declared().items()}
    if unknown := [name for name in given if name not in options]:
        raise TypeError(
            f"convert() has no argument {unknown[0]!r}. Among the sources' options: {suggest(unknown[0], options)}"
        )
    return {name: _value(option, given[name]) if name in given else option.default for name, option in options.items()}


def _value(option: Option, value: Any) -> Any:
    if option.choices and value not in option.choices:
        raise UsageError(f"{option.name} must be one of {', '.join(option.choices)}, not {value!r}.")
    # 25 and 25.0 must give one fingerprint.
    parse = option.parse or {bool: bool, float: float}.get(type(option.default))
    try:
        return value if parse is None or value is option.default else parse(value)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{option.name} ({flag_of(option.name)}) cannot be {value!r}: {error}.") from None


def changed(values: Mapping[str, Any]) -> list[Option]:
    """The options that are not at their default."""
    return [option for name, (_, option) in declared().items() if values[name] != option.default]


def warn_of_unused(values: Mapping[str, Any], sources: Collection[str]) -> None:
    for option in changed(values):
        if set(users := _sources_with(option)).isdisjoint(sources):
            whose = " and ".join(users)
            message = f"{flag_of(option.name)} has no effect: it is for {whose} recordings, and this run has none."
            warnings.warn(message, stacklevel=4)


def of_source(source: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values of one source's options. An option that is newer than a record gets its default."""
    return {option.name: values.get(option.name, option.default) for option in installed_sources()[source].options}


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
