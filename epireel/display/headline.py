"""The figures that head a store or an episode, in notebooks and in the report."""

from typing import Any

from ..common.text import byte_size


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def share(part: int, whole: int) -> str:
    """One bad row in a long episode must not read as none."""
    if not part:
        return "0%"
    return f"{part / whole:.1%}" if part / whole >= 0.001 else "<0.1%"


def store_facts(catalog: Any) -> dict[str, object]:
    frames, bad = catalog["frames"].to_numpy(), int(catalog["bad_frames"].to_numpy().sum())
    sources = ", ".join(f"{n['counts']:,} {n['values']}" for n in catalog["source"].value_counts().to_pylist())
    return {
        "episodes": f"{len(catalog):,}",
        "sources": sources or None,
        "rows": f"{frames.sum():,}",
        "length": duration(float((frames / catalog["fps"].to_numpy()).sum())),
        "bad rows": f"{bad:,} ({share(bad, int(frames.sum()))})",
        "size": byte_size(int(catalog["bytes"].to_numpy().sum())),
    }


def episode_facts(row: dict[str, Any]) -> dict[str, object]:
    return {
        "task": row["task"] or "none",
        "outcome": row["outcome"] or "none",
        "embodiment": row["embodiment"],
        "rows": f"{row['frames']:,} at {row['fps']:.1f} fps",
        "length": duration(row["frames"] / row["fps"]),
        "bad rows": f"{row['bad_frames']:,} ({share(row['bad_frames'], row['frames'])})",
        "size": f"{byte_size(row['bytes'])}, {row['profile']}",
    }
