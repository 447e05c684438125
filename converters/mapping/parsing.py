"""Reading a mapping from a YAML file or a dict. A mistake is a UsageError with its line and the nearest valid name.

The file is only composed into nodes, and no object is constructed from it. Its scalars are read by what their key
expects, so `as: [x, y, on, no]` gives names, and `1e-3` a number.
"""

import math
import numbers
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from collections.abc import Mapping as AnyMapping
from dataclasses import replace
from typing import Any, NoReturn

import msgspec

from epireel.common.text import as_list, plain_text
from epireel.converters.mapping import units
from epireel.converters.mapping.rules import METHODS, VECTORS, Cut, Lookup, Mapping, Part, Path, Rule
from epireel.schema import catalog, columns, layout, limits
from epireel.schema.conditions import masks_of, parse_condition
from epireel.schema.errors import UsageError, suggest

GivenMapping = str | os.PathLike[str] | AnyMapping[str, Any]

_RULE_KEYS, _PART_KEYS, _CUT_KEYS = (kind.__struct_encode_fields__ for kind in (Rule, Part, Cut))
_NUMBER = re.compile(r"([-+]?(?:\d+[.,]?\d*|\.\d+)(?:e[-+]?\d+)?) *([a-z]*)", re.ASCII | re.IGNORECASE)
_RATES = dict.fromkeys(("hz", "fps"), 1.0)
_SECONDS = {"ms": 1e-3, **dict.fromkeys(("s", "sec", "second", "seconds"), 1.0), "min": 60.0, "h": 3600.0}
_PLAIN_TAG = "tag:yaml.org,2002:"
_PLAIN_TYPES = ("str", "int", "float", "bool", "null", "timestamp", "seq", "map", "value")
_HINTS = {
    "character '\\t'": "Indent with spaces, not tabs.",
    "character '`'": "Take out the lines of ``` around it.",
    "scanning an alias": "Put a glob in quotes.",
    "undefined alias": "Put a glob in quotes.",
    "\u00a0": "The file has no-break spaces, as from a web page. Replace them with ordinary ones.",
}
_DEEPEST = 8
WHERE_COLUMNS = (
    *("id", "source", catalog.DATASET, "task", "outcome", "embodiment", "is_robot", "sim", "date", "source_folder"),
    *("path_under_src", "recording", "frames", "fps", "state_space", "action_space", "alignment"),
)
"""The columns of the catalog that a recording has before it is written."""


def mapping_of(
    given: GivenMapping | None,
    state: str | Iterable[str] = (),
    action: str | Iterable[str] = (),
    fps: float | None = None,
    recorded_fps: float | None = None,
) -> Mapping | None:
    """From the arguments of `convert`. The two rates replace those of every rule."""
    flags = {"state": as_list(state or ()) or None, "action": as_list(action or ()) or None}
    rates = {name: rate for name, rate in {"fps": fps, "recorded_fps": recorded_fps}.items() if rate is not None}
    if given is None:
        return _Parser("The flags").parse(flags | rates) if rates or any(flags.values()) else None
    if any(flags.values()):
        raise UsageError("--state and --action make a mapping of their own. With --mapping, put them into its rules.")
    mapping = parse_mapping(given)
    checked = _Parser("The flags").parse(rates).rules[0] if rates else None
    rules = [
        msgspec.structs.replace(each, **{name: getattr(checked, name) for name in rates}) for each in mapping.rules
    ]
    return replace(mapping, rules=rules)


def parse_mapping(given: GivenMapping) -> Mapping:
    if isinstance(given, AnyMapping):
        return _Parser("The mapping").parse(given)
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"mapping must be the path of a YAML file, or a dict, not a {type(given).__name__}.")
    parser = _Parser(os.fspath(given))
    return parser.parse(parser.read_file())


def require_columns(mapping: Mapping, of_stores: Collection[str]) -> None:
    """`of_stores` are the catalog's columns in the stores under SRC."""
    known = list(dict.fromkeys([*WHERE_COLUMNS, *of_stores]))
    for number, rule in enumerate(mapping.rules):
        for name, _, _ in map(parse_condition, rule.where):
            if name not in known:
                place = mapping.place(("rules", number, "where", name))
                raise UsageError(f"{place}: where has no column {name!r}. {suggest(name, known)}")


class _Parser:
    def __init__(self, name: str) -> None:
        self._name = name
        self._lines: dict[Path, int] = {}

    def read_file(self) -> Any:
        import yaml

        try:
            with open(os.path.expanduser(self._name), "rb") as file:
                data = file.read(limits.YAML_BYTES + 1)
            if len(data) > limits.YAML_BYTES:
                raise UsageError(f"{self._name} is over the limit of {limits.YAML_BYTES >> 10} KiB for a mapping.")
            documents = [node for node in yaml.compose_all(data, yaml.SafeLoader) if node.value]
        except OSError as error:
            raise UsageError(f"The mapping {self._name} cannot be read: {error.strerror}.") from None
        except yaml.MarkedYAMLError as error:
            mark, begun = error.problem_mark, error.context_mark
            context = f" {error.context}, from line {begun.line + 1}" if error.context and begun else ""
            seen = f"{error.context} {error.problem} {mark.buffer if mark else ''}"
            hint = next((f" {advice}" for sign, advice in _HINTS.items() if sign in seen), "")
            line = f", line {mark.line + 1}" if mark else ""
            raise UsageError(f"{self._name}{line} is not valid YAML: {error.problem}{context}.{hint}") from None
        except yaml.YAMLError as error:
            raise UsageError(f"{self._name} is not text in UTF-8: {' '.join(str(error).split())}.") from None
        except RecursionError:
            raise UsageError(f"{self._name} nests too deeply for a mapping.") from None
        if len(documents) > 1:
            raise UsageError(f"{self._name}, line {documents[1].start_mark.line + 1}: a second document begins here.")
        return self._plain(documents[0], (), documents[0]) if documents else None

    def _plain(self, node: Any, path: Path, start: Any) -> Any:
        """Dicts, lists, texts, None, and whole numbers where nothing of their text is lost."""
        self._lines[path], kind = start.start_mark.line + 1, node.tag.removeprefix(_PLAIN_TAG)
        if kind not in _PLAIN_TYPES:
            self._fail(path, f"a mapping has only plain values, and no {node.tag}.")
        if len(path) > _DEEPEST or len(self._lines) > limits.YAML_VALUES:  # aliases can repeat without end
            self._fail(path, f"a mapping may have {limits.YAML_VALUES:,} values, in {_DEEPEST} levels.")
        if node.id == "sequence":
            return [self._plain(item, (*path, number), item) for number, item in enumerate(node.value)]
        if node.id == "mapping":
            pairs = self._pairs(node, path, 0)
            return {name: self._plain(value, (*path, name), key) for name, (key, value) in pairs.items()}
        is_whole = kind == "int" and re.fullmatch(r"0|-?[1-9]\d{0,17}", node.value)
        return None if kind == "null" else int(node.value) if is_whole else node.value

    def _pairs(self, node: Any, path: Path, depth: int) -> dict[str, tuple[Any, Any]]:
        """With those that `<<` merges in."""
        own, merged = dict[str, tuple[Any, Any]](), dict[str, tuple[Any, Any]]()
        for key, value in node.value:
            place = f"{self._name}, line {key.start_mark.line + 1}"
            if key.tag == f"{_PLAIN_TAG}merge":
                others = value.value if value.id == "sequence" else [value]
                if depth > 2 or len(others) > _DEEPEST or any(other.id != "mapping" for other in others):
                    raise UsageError(f"{place}: << takes a few anchors of keys and values, in at most three levels.")
                for other in others:
                    merged = self._pairs(other, path, depth + 1) | merged
            elif key.id != "scalar" or key.value in own:
                raise UsageError(
                    f"{place}: {f'{key.value} is given twice' if key.id == 'scalar' else 'a key is text'}."
                )
            else:
                own[key.value] = key, value
        return merged | own

    def _fail(self, path: Path, message: str) -> NoReturn:
        place = Mapping((), self._name, self._lines).place(path)
        if not self._lines and len(path) > 2:
            place += ", at " + "".join(f"[{each}]" if isinstance(each, int) else f".{each}" for each in path)[1:]
        raise UsageError(f"{place}: {message}")

    def parse(self, content: Any) -> Mapping:
        """The keys beside `rules` count for every rule that lacks them."""
        if not content:
            raise UsageError(f"{self._name} is empty. `epireel inspect SRC --mapping FILE` writes a draft.")
        shared = self._fields(content, (), ("rules", *_RULE_KEYS))
        rules = []
        for number, given in enumerate(self._items(shared.pop("rules", [{}]), ("rules",))):
            own = self._fields(given, path := ("rules", number), _RULE_KEYS)
            for name in shared.keys() - own.keys():
                self._repeat_lines((name,), (*path, name))
            rules.append(self._rule(shared | own, path))
        self._require_one_unit_a_name(rules)
        return Mapping(rules, self._name, self._lines)

    def _repeat_lines(self, old: Path, new: Path) -> None:
        self._lines |= {(*new, *path[len(old) :]): n for path, n in self._lines.items() if path[: len(old)] == old}

    def _fields(self, value: Any, path: Path, known: Collection[str]) -> dict[str, Any]:
        """Without the empty ones."""
        if not isinstance(value, AnyMapping):
            self._fail(path, f"here go keys with values, such as `{next(iter(known))}: ...`, not {value!r:.60}.")
        fields = {}
        for given, item in value.items():
            name = re.sub(r"[- ]", "_", plain_text(str(given)).strip().lower())
            if name not in known:
                self._fail((*path, given), f"there is no key {given!r} here. {suggest(name, known)}")
            if name in fields:
                self._fail((*path, given), f"{name} is given twice.")
            if name != given:
                self._repeat_lines((*path, given), (*path, name))
            fields[name] = item
        return {name: item for name, item in fields.items() if item is not None}

    def _items(self, value: Any, path: Path) -> list[Any]:
        """One value counts as a list of one."""
        if not isinstance(value, list | tuple | range):
            self._repeat_lines(path, (*path, 0))
            return [value]
        if not 0 < len(value) <= limits.YAML_VALUES:
            self._fail(path, f"{path[-1]} needs from 1 to {limits.YAML_VALUES:,} entries.")
        return list(value)

    def _text(self, value: Any, path: Path) -> str:
        if isinstance(value, bool) or not isinstance(value, str | int) or not plain_text(str(value)).strip():
            self._fail(path, f"here goes some text, not {value!r:.60}.")
        return plain_text(str(value)).strip()

    def _number(self, value: Any, path: Path, suffixes: AnyMapping[str, float] | None = None) -> float:
        number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
        if isinstance(value, str) and (match := _NUMBER.fullmatch(plain_text(value).strip().replace("\u2212", "-"))):
            if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", match[1]):
                self._fail(
                    path, f"{value} may be {match[1].replace(',', '')} or {match[1].replace(',', '.')}. Write one."
                )
            number = float(match[1].replace(",", ".")) * {"": 1.0, **(suffixes or {})}.get(match[2].lower(), math.nan)
        if not math.isfinite(number):
            self._fail(path, f"{path[-1]} must be a number, not {value!r:.60}.")
        return number

    def _rate(self, value: Any, path: Path) -> float:
        if not limits.LOWEST_FPS <= (rate := self._number(value, path, _RATES)) <= limits.HIGHEST_FPS:
            self._fail(path, f"{path[-1]} must be from {limits.LOWEST_FPS:g} to {limits.HIGHEST_FPS:,}, not {rate:g}.")
        return rate

    def _choice(self, value: Any, path: Path, choices: Collection[str]) -> str:
        if (text := self._text(value, path).lower()) not in choices:
            self._fail(path, f"{path[-1]} cannot be {value!r}. {suggest(text, choices)}")
        return text

    def _read(
        self, fields: dict[str, Any], path: Path, readers: dict[str, Callable[[Any, Path], Any]]
    ) -> dict[str, Any]:
        return {name: readers[name](value, (*path, name)) for name, value in fields.items()}

    def _each(self, read: Callable[[Any, Path], Any]) -> Callable[[Any, Path], list[Any]]:
        return lambda value, path: [read(item, (*path, n)) for n, item in enumerate(self._items(value, path))]

    def _rule(self, fields: dict[str, Any], path: Path) -> Rule:
        readers: dict[str, Callable[[Any, Path], Any]] = {"where": self._where, "cut": self._cut}
        readers |= dict.fromkeys(("fps", "recorded_fps"), self._rate) | dict.fromkeys(VECTORS, self._parts)
        readers |= dict.fromkeys(("streams", "columns"), self._renames) | dict.fromkeys(
            ("task", "outcome"), self._label
        )
        readers["tactile"] = lambda value, path: self._each(self._text)(value, path) if value != [] else []
        return Rule(**self._read(fields, path, readers))

    def _where(self, value: Any, path: Path) -> list[str]:
        """`{embodiment: so101, frames: ">100"}`, or conditions as `--where` takes them."""
        texts: dict[Path, list[str]] = {}
        if not isinstance(value, AnyMapping):
            texts[path] = self._each(self._text)(value, path)
        for name, wanted in value.items() if isinstance(value, AnyMapping) else ():
            items = self._items(wanted, (*path, name))
            if any(isinstance(item, AnyMapping | list) for item in items):
                self._fail((*path, name), f"{name} takes a value or a list of values.")
            values = [plain_text("none" if item is None else catalog.as_text(item)) for item in items]
            column = str(name).lower() if str(name).lower() in WHERE_COLUMNS else name
            texts[*path, name] = [re.sub(r"^(?:(!=|[<>]=?) *)?", lambda sign: sign[1] or "=", each) for each in values]
            texts[*path, name] = [f"{column}{each}" for each in texts[*path, name]]
        for place, conditions in texts.items():
            try:
                parsed = list(map(parse_condition, conditions))
                masks_of(
                    catalog.SCHEMA.empty_table(), [each for each in parsed if each.column in catalog.SCALAR_FIELDS]
                )
            except UsageError as error:
                self._fail(place, str(error))
        return [str(parse_condition(each)) for conditions in texts.values() for each in conditions]

    def _renames(self, value: Any, path: Path) -> dict[str, str]:
        """A list keeps its names."""
        if not isinstance(value, AnyMapping):
            value = {name: name for name in self._each(self._text)(value, path)} if value != [] else {}
        renames = {self._text(new, (*path, new)): self._text(old, (*path, new)) for new, old in value.items()}
        for name in renames:
            is_path = layout.stays_inside(name) and "/" not in name and name != "zarr.json"
            if name in (*columns.COMMON.names, columns.SPAN) or (path[-1] == "streams" and not is_path):
                self._fail(
                    (*path, name),
                    f"{name!r} cannot be a new name. The new name goes first, as in `top: /camera/image`. A stream's "
                    f"has only ASCII letters, digits, _, . and -. Reserved are: {', '.join(columns.COMMON.names)}.",
                )
        return renames

    def _label(self, value: Any, path: Path) -> str | Lookup:
        if not isinstance(value, AnyMapping):
            return self._text(value, path)
        return Lookup(self._text(self._fields(value, path, ["from"]).get("from"), (*path, "from")))

    def _cut(self, value: Any, path: Path) -> Cut:
        readers: dict[str, Callable[[Any, Path], Any]] = {"in": self._text, "while": self._text}
        readers["gap"] = lambda given, path: self._number(given, path, _SECONDS)
        readers["by"] = lambda given, path: self._choice(given, path, ["span"])
        cut = msgspec.convert(fields := self._read(self._fields(value, path, _CUT_KEYS), path, readers), Cut)
        if len(fields.keys() - {"in"}) != 1 or (cut.gap_in and cut.gap is None):
            self._fail(path, "cut takes one of `gap: 2s`, `by: span` and `while: KEY`. Only gap may have `in: KEY`.")
        if cut.gap is not None and not 0 < cut.gap < 1e9:
            self._fail((*path, "gap"), f"gap must be some time, such as 2s, not {cut.gap:g} s.")
        return cut

    def _parts(self, value: Any, path: Path) -> list[Part]:
        parts: list[Part] = self._each(self._part)(value, path)
        if not any(part.names for part in parts):
            return parts
        for number, part in enumerate(parts):
            if not part.names:
                if not part.take or not all(isinstance(each, str) for each in part.take):
                    self._fail((*path, number), f"another part of this {path[-1]} has `as`, so this one needs it too.")
                parts[number] = msgspec.structs.replace(part, names=part.take)
        names = Counter(name for part in parts for name in part.names or ())
        if twice := [name for name, count in names.items() if count > 1]:
            last = max(number for number, part in enumerate(parts) if twice[0] in (part.names or ()))
            self._fail((*path, last, "as"), f"this {path[-1]} has two elements called {twice[0]!r}.")
        return parts

    def _part(self, value: Any, path: Path) -> Part:
        readers: dict[str, Callable[[Any, Path], Any]] = {"from": self._text, "as": self._each(self._text)}
        readers |= {"take": self._each(self._element), "scale": self._number, "offset": self._number}
        readers |= dict.fromkeys(("from_unit", "unit"), self._unit)
        readers["resample"] = lambda given, path: self._choice(given, path, METHODS)
        fields = self._fields(value, path, _PART_KEYS) if isinstance(value, AnyMapping) else {"from": value}
        if "from" not in fields:
            self._fail(path, "a part needs `from`: a key as `epireel inspect` prints it.")
        part = msgspec.convert(self._read(fields, path, readers), Part)
        if part.take and part.names and len(part.take) != len(part.names):
            self._fail((*path, "as"), f"take has {len(part.take)} entries, and as has {len(part.names)}.")
        if part.from_unit and not part.unit:
            self._fail((*path, "from_unit"), "from_unit needs `unit`, the unit to convert to.")
        if part.from_unit and part.unit and units.factor(part.from_unit, part.unit) is None:
            wrong = next((name for name in ("from_unit", "unit") if getattr(part, name) not in units.KNOWN), "unit")
            advice = f"Use `scale` for other units. {suggest(getattr(part, wrong), units.KNOWN)}"
            self._fail((*path, wrong), f"{part.from_unit} cannot be converted to {part.unit}. {advice}")
        return part

    def _element(self, value: Any, path: Path) -> str | int:
        return (
            int(value)
            if isinstance(value, numbers.Integral) and not isinstance(value, bool)
            else self._text(value, path)
        )

    def _unit(self, value: Any, path: Path) -> str:
        if meant := units.meant(unit := units.spelled(self._text(value, path))):
            self._fail(path, f"there is no unit {value!r}. Did you mean {meant!r}?")
        return unit

    def _require_one_unit_a_name(self, rules: list[Rule]) -> None:
        for vector in VECTORS:
            known: dict[str, str] = {}
            for number, rule in enumerate(rules):
                for place, part in enumerate(rule.parts(vector)):
                    for name in part.names or () if part.unit else ():
                        if known.setdefault(name, part.unit or "") != part.unit:
                            self._fail(
                                ("rules", number, vector, place, "unit"),
                                f"{name} is in {part.unit} here, and in {known[name]} in an earlier rule. Convert it: "
                                f"`from_unit: {part.unit}, unit: {known[name]}`.",
                            )
