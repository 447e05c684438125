"""Values that would make a new class of episodes, which is often a slip of the pen."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from epireel.common.text import plain_text

_MOST_NAMED = 8
_MOST_COMPARED = 50


def look_alike(text: str, known: Iterable[str]) -> str | None:
    folded, word = {plain_text(each).casefold().strip(): each for each in known}, plain_text(text).casefold().strip()
    starts = [each for each in folded if min(len(each), len(word)) > 2 and each[: len(word)] == word[: len(each)]]
    return next((folded[each] for each in [*difflib.get_close_matches(word, folded, 1, 0.8), *starts]), None)


def new_classes(catalog: pa.Table, column: str, values: Iterable[Any]) -> Iterator[tuple[str, bool]]:
    """A sentence for each, and whether it looks like one that the store has."""
    known = sorted(catalog[column].drop_null().unique().to_pylist())
    for value in dict.fromkeys(values):
        if known and value is not None and value not in known:
            alike = look_alike(value, known)
            others = ", ".join(map(repr, known[:_MOST_NAMED])) + ", ..." * (len(known) > _MOST_NAMED)
            hint = f" Did you mean {alike!r}?" if alike else ""
            yield f"The {column} {value!r} makes a new class, beside {others}.{hint}", alike is not None
        known += [value] if value is not None and value not in known and len(known) < _MOST_COMPARED else []
