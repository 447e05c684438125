"""The texts that a user gives as labels, to a conversion or to an edit: normalizing them, and finding likely typos."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from epireel.common.text import plain_text
from epireel.schema.errors import UsageError

_MOST_NAMED = 8
_MOST_COMPARED = 50


def label_text(name: str, text: str | None) -> str | None:
    """A user's text, normalized so that texts which look the same are equal. None stays None."""
    if text is not None and (not isinstance(text, str) or not plain_text(text).strip()):
        raise UsageError(f"{name} must be some text, not {text!r}.")
    return text and plain_text(text)


def label_flags(task: str | None, outcome: str | None) -> dict[str, str]:
    """Those of the two that were given."""
    given = {"task": label_text("task", task), "outcome": label_text("outcome", outcome)}
    return {name: text for name, text in given.items() if text}


def new_classes(catalog: pa.Table, column: str, values: Iterable[Any]) -> Iterator[tuple[str, bool]]:
    """A sentence for each value that is new in the column, and whether it looks like one that the store has."""
    known = sorted(catalog[column].drop_null().unique().to_pylist())
    for value in dict.fromkeys(values):
        if value is None or value in known:
            continue
        if known:
            alike = look_alike(value, known)
            others = ", ".join(map(repr, known[:_MOST_NAMED])) + (", ..." if len(known) > _MOST_NAMED else "")
            hint = f" Did you mean {alike!r}?" if alike else ""
            yield f"The {column} {value!r} is a new class. The store already has {others}.{hint}", alike is not None
        if len(known) < _MOST_COMPARED:
            known.append(value)


def look_alike(text: str, known: Iterable[str]) -> str | None:
    """A known text that is nearly the same, or of which one is the start of the other."""
    folded, word = {plain_text(each).casefold().strip(): each for each in known}, plain_text(text).casefold().strip()
    starts = [each for each in folded if min(len(each), len(word)) > 2 and each[: len(word)] == word[: len(each)]]
    return next((folded[each] for each in [*difflib.get_close_matches(word, folded, 1, 0.8), *starts]), None)
