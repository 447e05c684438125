"""Every speed ratio against a peer, in one picture."""

from pathlib import Path
from typing import Any


def draw(results: dict[str, dict[str, Any]], out: Path) -> None:
    from matplotlib.figure import Figure

    ratios = {name: result["value"] for name, result in results.items() if " vs " in name}
    figure = Figure(figsize=(8, 0.3 * len(ratios) + 1), layout="constrained")
    axes = figure.subplots()
    colours = ["#2f7fc1" if ratio >= 1 else "#d1495b" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.3g}x" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="#444444", linewidth=0.8)
    axes.set(
        xscale="log", xlim=(min(ratios.values()) / 3, max(ratios.values()) * 3), xlabel="times as fast, in CPU time"
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(out, dpi=110)
