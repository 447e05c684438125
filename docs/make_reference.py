"""`make docs`: writes the generated pages of the reference, from docstrings, --help and the table of checks."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from textwrap import dedent
from typing import Any

import click

import epireel
from epireel import compat
from epireel.checks import kinds
from epireel.cli import GROUPS, cli
from epireel.converters import api
from epireel.integrations import openpi

_MODULES = (epireel, compat, openpi, api)
_GIVEN_TO_PLUGINS = {"Folder", "SourcePath", "Topic", "Original", "Source", "SourceError"}
_CONSTRUCTED = {"Normalizer", "ReactVideoDataset", *api.__all__} - _GIVEN_TO_PLUGINS
"""The classes that users construct. Only these are shown with a signature."""
_CODE = re.compile(r" +\S|try:|class |with |for |[\w.]+(\(|\[| = )|\w+(, \w+)+ = ")
_SECTION = re.compile(r"([A-Z].*?):?\n(?= +\S)")


def pages() -> dict[Path, str]:
    parts = {"api": _api(), "commands": _commands(), "sources": _sources(), "checks": _checks()}
    folder = Path(__file__).with_name("reference")
    return {folder / f"{name}.md": "\n\n".join(filter(None, each)) + "\n" for name, each in parts.items()}


def _api() -> Iterator[str]:
    yield "# Python API"
    yield "`make docs` generates this page from the docstrings."
    yield "Only these names are public, with their members that are documented here."
    for module in _MODULES:
        yield f"## `{module.__name__}`"
        if module is epireel:
            names = sorted(module.__all__, key=lambda name: name[0].isupper())
        else:
            names = [name for name in module.__all__ if name not in epireel.__all__]
        if module is api:
            yield _docstring(module)
        yield ", ".join(f"`{name}`" for name in names)
        for name in names:
            value = getattr(module, name)
            yield from _entry(name, value)
            if inspect.isclass(value) and (module is epireel or value is api.Source):
                for key, member in _members(value):
                    yield from _entry(f"{name}.{key}", member)


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    """A class that defines `__dir__` lists its public members there."""
    shown = vars(kind).get("__dir__", lambda _: dir(kind))(None)
    for key, member in vars(kind).items():
        if key in shown and not key.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
            yield key, member


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"{'####' if '.' in name else '###'} {name}"
    if inspect.isfunction(value) or (name in _CONSTRUCTED and inspect.isclass(value)):
        yield f"`{name}{_signature(value)}`"
    yield _docstring(value)


def _signature(function: Any) -> str:
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    plain = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return str(plain).replace("<factory>", "...")


def _commands() -> Iterator[str]:
    yield "# Commands"
    yield "`make docs` generates this page from `epireel COMMAND --help`."
    root = click.Context(cli, info_name="epireel", terminal_width=116, **cli.context_settings)
    yield f"```text\n{cli.get_help(root)}\n```"
    for title, commands in GROUPS.items():
        yield f"## {title}"
        for command in commands:
            yield f"### {command.name}"
            yield f"```text\n{command.get_help(click.Context(command, root, command.name))}\n```"


def _sources() -> Iterator[str]:
    yield "# Sources"
    yield "`make docs` generates this page from the docstrings of the built-in sources."
    yield "[Bringing data in](../guides/importing.md) has the rules that they share."
    for source in api.installed_sources().values():
        if source.__module__.startswith("epireel."):
            name = source.__name__
            yield f"## {name.upper() if name in ('Hdf5', 'Rlds', 'Ros') else name}"
            yield _docstring(source)
            yield f"**Looks for:** {_text(source.looks_for)}."
            yield "\n".join(f"- `--{each.name.replace('_', '-')}`: {_text(each.help)}" for each in source.options)


def _checks() -> Iterator[str]:
    yield "# Checks"
    yield "`make docs` generates this page from the table of checks."
    yield "[Checking and curating](../guides/curating.md#find-faults) says how to run them."
    rows = (f"| `{name}` | {check.meaning} | {check.spoils} |" for name, check in kinds.CHECKS.items())
    yield "\n".join(["| Check | Finds that | Are its rows invalid? |", "|---|---|---|", *rows])
    yield "## Limits"
    yield 'Change a limit with `--limit black=20`, or in Python with `limits={"black": 20}`.'
    yield _docstring(kinds.Limits)
    rows = (f"| `{default}` | {meaning} |" for default, meaning in kinds.described())
    yield "\n".join(["| Default | Meaning |", "|---|---|", *rows])


def _docstring(value: Any) -> str:
    """Its paragraphs as Markdown. Neighbouring paragraphs of code become one block."""
    paragraphs = re.split(r"\n\n(?=\S|    \S)", inspect.getdoc(value) or "")
    return "\n\n".join(map(_markdown, paragraphs)).replace("\n```\n\n```python\n", "\n\n")


def _markdown(paragraph: str) -> str:
    """A paragraph is a table, a list, a section such as "Args:", code or text."""
    if paragraph.startswith("|"):
        return paragraph
    introduction, *bullets = re.split(r"(?m)^- ", paragraph)
    if bullets:
        return "\n".join([f"{_text(introduction)}\n", *(f"- {_text(each)}" for each in bullets)]).strip()
    if section := _SECTION.match(paragraph):
        return _section(section[1], dedent(paragraph[section.end() :]))
    if _CODE.match(paragraph):
        language = "toml" if paragraph.lstrip().startswith("[project") else "python"
        return f"```{language}\n{dedent(paragraph)}\n```"
    return _text(paragraph)


def _section(title: str, body: str) -> str:
    if title == "Returns":
        return f"**Returns:** {_text(body)}"
    items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=\S)", body))
    lines = (f"- `{name.replace('`', '')}`: {_text(text)}" if text else f"- {_text(name)}" for name, _, text in items)
    return "\n".join([f"**{title}**\n", *lines])


def _text(text: str) -> str:
    """On one line, with Markdown's special characters escaped outside backticks."""
    pieces = " ".join(text.split()).split("`")
    return "`".join(piece if n % 2 else re.sub(r"[<*]", r"\\\g<0>", piece) for n, piece in enumerate(pieces))


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
