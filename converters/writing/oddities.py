"""What an episode's record says of its unusual videos."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...schema.record import spans_where
from ...schema.spans import Array
from ..formats.pictures import Pictures

DECISION = "unusual_video"
"""From a stream to the kinds of its oddities. 1.0.0 noticed none, so `--repair` knows its episodes by the lack."""


def with_oddities(fields: dict[str, Any], streams: Mapping[str, tuple[Pictures, Array]]) -> dict[str, Any]:
    """A description's fields, with the findings, notes and decision of the streams' pictures and rows."""
    findings, notes, kinds = list(fields["findings"]), list(fields["notes"]), dict[str, list[str]]()
    for name, (pictures, rows) in streams.items():
        for oddity in pictures.oddities:
            kinds.setdefault(name, []).append(oddity.kind)
            notes += [f"{pictures.name} {oddity.note}"] * bool(oddity.note)
            findings += spans_where(np.isin(rows, oddity.unreadable), f"{name}_unreadable")
    decisions = {**fields["decisions"], DECISION: kinds} if kinds else fields["decisions"]
    return fields | {"findings": findings, "notes": notes, "decisions": decisions}
