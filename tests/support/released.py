"""What a release promises, in forms that can be compared."""

import dataclasses
import hashlib
import inspect
import json

import click
import numpy as np

import epireel
from epireel.cli import cli
from epireel.converters import api
from epireel.integrations import openpi


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def planes_digest(frames):
    """Of decoded planes, which unlike RGB are the same in every FFmpeg build."""
    total = hashlib.sha256()
    for frame in frames:
        total.update(np.ascontiguousarray(frame if isinstance(frame, np.ndarray) else frame.to_ndarray()).tobytes())
    return total.hexdigest()


def _arguments(name, function):
    yield name
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters):
        kind = {each.KEYWORD_ONLY: "keyword", each.VAR_KEYWORD: "any keyword"}.get(each.kind, f"argument {place}")
        yield f"{name} {kind} {each.name}" + ("" if each.default is each.empty else f" = {each.default!r}")


def shown_members(kind):
    """A class whose other members serve our own tools lists the public ones in `__dir__`."""
    shown = vars(kind).get("__dir__", lambda _: dir(kind))(None)
    return {name: value for name, value in vars(kind).items() if name in shown or name.startswith("__")}


def _members(name, kind, is_constructed):
    yield f"{name} is a {' '.join(base.__name__ for base in kind.__mro__[1:] if base is not object) or 'class'}"
    yield from (
        f"{name}.{field.name}" for field in (dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ())
    )
    protocols = ("__len__", "__iter__", "__getitem__", "__contains__", "__array__", *["__init__"] * is_constructed)
    for member, value in shown_members(kind).items():
        if inspect.isfunction(value) and (not member.startswith("_") or member in protocols):
            is_named = not member.startswith("_") or member == "__init__"
            yield from _arguments(f"{name}.{member}", value) if is_named else [f"{name}.{member}"]
        elif isinstance(value, property) and not member.startswith("_"):
            yield f"{name}.{member}"


def surface(instances):
    """One line for each public name, argument and flag. `instances` show the attributes that no class lists."""
    shown = [(each, name) for each in instances for name in vars(each) if name in dir(each)]
    lines = [f"{type(each).__name__}.{name}" for each, name in shown if not name.startswith("_")]
    for module in (epireel, epireel.compat):
        for name in module.__all__:
            value = getattr(module, name)
            lines += (
                _members(name, value, module is epireel.compat or name == "Normalizer")
                if inspect.isclass(value)
                else _arguments(name, value)
            )
    for name in api.__all__:
        value = getattr(api, name)
        is_constructed = name not in (
            "Source",
            "SourceError",
            "SourcePath",
            "Folder",
            "Topic",
        ) and not inspect.ismodule(value)
        lines += _arguments(f"api.{name}", value) if is_constructed else [f"api.{name}"]
    for name in openpi.__all__:
        lines += _arguments(f"integrations.openpi.{name}", getattr(openpi, name))
    lines += _members("api.Source", api.Source, False)
    for name, command in {"": cli, **cli.commands}.items():
        for parameter in [each for each in command.get_params(click.Context(command)) if "--help" not in each.opts]:
            facts = parameter.to_info_dict()
            choices = facts["type"].get("choices") or [None]
            default = f" = {facts['default']}" if facts["default"] and facts["name"] != "version" else ""
            kind = "..." * bool(facts["multiple"] or facts["nargs"] < 0) + " (switch)" * bool(facts.get("is_flag"))
            lines += [
                " ".join(filter(None, ["epireel", name, *facts["opts"], choice])) + kind + default for choice in choices
            ]
    return sorted(set(lines))
