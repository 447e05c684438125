"""What a user should hear about an edit that may be a slip."""

import shlex
import warnings
from collections.abc import Collection, Iterator, Mapping

import pyarrow as pa

from epireel.common.progress import Progress
from epireel.common.text import plain_text
from epireel.converters.writing.classes import look_alike, new_classes
from epireel.converters.writing.edits import LABELLED
from epireel.curation.request import LabelRequest
from epireel.schema.catalog import field_names
from epireel.schema.record import Value


def remark_on(requests: Collection[LabelRequest], catalog: pa.Table, progress: Progress) -> None:
    """`catalog` is the whole store's, before the edits. What looks like a slip is a warning."""
    outcomes = [request.values.get("outcome") for request in requests]
    for remark, is_doubtful in [*new_classes(catalog, "outcome", outcomes), *_on_fields(requests, catalog)]:
        if is_doubtful:
            warnings.warn(remark, stacklevel=3)
        else:
            progress.say(f"Note: {remark}")


def on_look_alikes(requests: Mapping[str, LabelRequest], catalog: pa.Table) -> None:
    """A recording's own text stays as it was recorded, and so may differ from a label in nothing that shows."""
    for name in LABELLED:
        given = {episode: request.values[name] for episode, request in requests.items() if name in request.values}
        pairs = zip(catalog["id"].to_pylist(), catalog[name].to_pylist(), strict=True) if given else ()
        others, texts = {text for episode, text in pairs if text and episode not in given}, set(given.values())
        for text in sorted(others - texts):
            if plain_text(text) in texts:
                flags = shlex.join(["--where", f"{name}={text}", f"--set-{name}", plain_text(text)])
                warnings.warn(
                    f"Other episodes have the {name} {text!a}, which only looks the same. To make them one: "
                    f"epireel label STORE {flags}",
                    stacklevel=3,
                )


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
