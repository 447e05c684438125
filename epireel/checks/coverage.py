"""Which checks an episode gives nothing to work on."""

from collections.abc import Iterator

import msgspec

from epireel.checks.evidence import LABELS, Evidence

_OF_A_VECTOR = ("not_finite", "jump", "constant", "narrow")
_OF_BOTH_VECTORS = ("stuck", "copied_action")
_OF_PICTURES = ("black", "blown_out", "frozen", "held", "torn")


class NotRun(msgspec.Struct, frozen=True):
    check: str
    key: str | None
    why: str


def not_run(evidence: Evidence) -> Iterator[NotRun]:
    """Not those of depth, of a gel or of two cameras, which few robots have."""
    cameras, has_state = evidence.streams("rgb"), bool(evidence.state.is_usable.any())
    vectors = {"state": evidence.state, "action": evidence.action}
    missing = [key for key, series in vectors.items() if not series.is_usable.any()]
    why = f"there is no {' and no '.join(missing)}"
    for key in missing:
        yield from (NotRun(check, key, why) for check in _OF_A_VECTOR)
    if missing:
        yield from (NotRun(check, None, why) for check in _OF_BOTH_VECTORS)
        yield NotRun("lag", "state", why)
    for name in evidence.streams("rgb", "depth"):
        if not has_state and not set(cameras) - {name}:
            yield from (NotRun(check, name, why) for check in ("frozen", "held", "lag"))
    for name in evidence.streams(*LABELS):
        yield from (NotRun(check, name, f"{name} is a label image, and no camera") for check in _OF_PICTURES)
    if not evidence.kinds:
        yield from (NotRun(check, None, "there are no pictures") for check in ("undecodable", *_OF_PICTURES))
