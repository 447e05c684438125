"""`make docs`: writes api.md from the docstrings."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from textwrap import dedent
from typing import Any

import epireel
from epireel import compat
from epireel.converters import api
from epireel.integrations import openpi

_MODULES = (epireel, compat, openpi, api)
_CONSTRUCTED = {"Normalizer", "ReactVideoDataset", *api.__all__} - {
    "Folder",
    "SourcePath",
    "Topic",
    "Original",
    "Source",
    "SourceError",
}
_CODE = re.compile(r" +\S|try:|class |with |for |[\w.]+(\(|\[| = )|\w+(, \w+)+ = ")
_SECTION = re.compile(r"([A-Z].*?):?\n(?= +\S)")
_HEAD = """# Reference

Every public name, from its docstring: `make docs` writes this page. For the commands, see `epireel COMMAND --help`.
"""


def page() -> str:
    parts = [_HEAD.strip()]
    for module in _MODULES:
        parts.append(f"## `{module.__name__}`")
        names = [name for name in module.__all__ if module is epireel or name not in epireel.__all__]
        names = sorted(names, key=lambda name: name[0].isupper()) if module is epireel else names
        parts.append(", ".join(f"`{name}`" for name in names))
        for name in names:
            parts += _entry(name, value := getattr(module, name), name in _CONSTRUCTED)
            if inspect.isclass(value) and (module is epireel or value is api.Source):
                parts += (part for pair in _members(name, value) for part in _entry(*pair, False))
    return "\n\n".join(filter(None, parts)) + "\n"


def _members(name: str, kind: type) -> Iterator[tuple[str, Any]]:
    shown = vars(kind).get("__dir__", lambda _: dir(kind))(None)
    for key, member in vars(kind).items():
        if key in shown and not key.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
            yield f"{name}.{key}", member


def _entry(name: str, value: Any, is_constructed: bool) -> Iterator[str]:
    yield f"{'####' if '.' in name else '###'} {name}"
    if inspect.isfunction(value) or (is_constructed and inspect.isclass(value)):
        yield f"`{name}{_signature(value)}`"
    for paragraph in re.split(r"\n\n(?=\S|    \S)", inspect.getdoc(value) or ""):
        yield _markdown(paragraph)


def _signature(function: Any) -> str:
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    plain = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return str(plain).replace("<factory>", "...")


def _markdown(paragraph: str) -> str:
    if not (section := _SECTION.match(paragraph)):
        return f"```python\n{dedent(paragraph)}\n```" if _CODE.match(paragraph) else _as_text(paragraph)
    body = dedent(paragraph[section.end() :])
    if section[1] == "Returns":
        return f"**Returns:** {_as_text(body)}"
    items = (_as_text(item).partition(": ") for item in re.split(r"\n(?=\S)", body))
    return "\n".join([f"**{section[1]}**\n", *(f"- `{name}`: {text}" for name, _, text in items)])


def _as_text(text: str) -> str:
    """On one line, and with nothing outside backticks that Markdown would take for its own."""
    pieces = " ".join(text.split()).split("`")
    return "`".join(piece if n % 2 else re.sub(r"[<*]", r"\\\g<0>", piece) for n, piece in enumerate(pieces))


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
