"""What a user should hear about an edit that may be a slip."""

import warnings
from collections.abc import Collection, Iterator

import pyarrow as pa

from ..common.progress import Progress
from ..converters.writing.classes import look_alike, new_classes
from ..schema.catalog import field_names
from ..schema.record import Value
from .request import LabelRequest


def remark_on(requests: Collection[LabelRequest], catalog: pa.Table, progress: Progress) -> None:
    """`catalog` is the whole store's, before the edits. What looks like a slip is a warning."""
    outcomes = [request.values.get("outcome") for request in requests]
    for remark, is_doubtful in [*new_classes(catalog, "outcome", outcomes), *_on_fields(requests, catalog)]:
        if is_doubtful:
            warnings.warn(remark, stacklevel=3)
        else:
            progress.say(f"Note: {remark}")


def _on_fields(requests: Collection[LabelRequest], catalog: pa.Table) -> Iterator[tuple[str, bool]]:
    known = field_names(catalog)
    for name in dict.fromkeys(name for request in requests for name in request.fields):
        given = [value for request in requests if (value := request.fields.get(name)) is not None]
        before = catalog[name].drop_null().unique().to_pylist() if name in known else []
        if given and name not in known and (alike := look_alike(name, known)):
            yield f"{name} is a new field, beside {alike}.", True
        if len(kinds := sorted(set(map(_kind, [*before, *given])))) > 1:
            yield f"{name} has been given {' and '.join(kinds)}. While it holds both, it reads as text.", True
        seen, spellings = set(before), {value.casefold(): value for value in before if isinstance(value, str)}
        for value in dict.fromkeys(given):
            if isinstance(value, str) and value not in seen and spellings.setdefault(value.casefold(), value) != value:
                yield f"The {name} {value!r} makes a new class, beside {spellings[value.casefold()]!r}.", True


def _kind(value: Value) -> str:
    return "text" if isinstance(value, str) else "true or false" if isinstance(value, bool) else "numbers"
