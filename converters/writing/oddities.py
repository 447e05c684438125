"""What an episode's record says of its unusual videos."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from epireel.converters.formats.pictures import Pictures
from epireel.schema.record import spans_where
from epireel.schema.spans import Array

DECISION = "unusual_video"
"""From a stream to the kinds of its oddities. 1.0.0 noticed none, so `--repair` knows its episodes by the lack."""


def with_oddities(fields: dict[str, Any], streams: Mapping[str, tuple[Pictures, Array]]) -> dict[str, Any]:
    """A description's fields, with the findings, notes and decision of the streams' pictures and rows."""
    findings, notes = list(fields["findings"]), list(fields["notes"])
    kinds = dict(fields["decisions"].get(DECISION, {}))  # a copy has its original's
    for name, (pictures, rows) in streams.items():
        for oddity in pictures.oddities:
            kinds[name] = [*kinds.get(name, []), oddity.kind]
            notes += [f"{pictures.name} {oddity.note}"] * bool(oddity.note)
            findings += spans_where(np.isin(rows, oddity.unreadable), f"{name}_unreadable")
            findings += spans_where(np.isin(rows, oddity.damaged), f"{name}_damaged")
    decisions = {**fields["decisions"], DECISION: kinds} if kinds else fields["decisions"]
    return fields | {"findings": findings, "notes": notes, "decisions": decisions}
