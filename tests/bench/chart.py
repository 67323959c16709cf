"""Draws the speed-ups over Inductor. As a script, it takes the JSON results and an SVG file."""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

GAIN, LOSS = "#2a7ab0", "#c4543a"


def _panel(axes, title, rows, ours, theirs, form):
    ratios = [theirs(row) / ours(row) for row in rows.values()]
    bars = axes.barh(list(rows), ratios, color=[GAIN if r >= 1 else LOSS for r in ratios])
    axes.bar_label(bars, fmt=form, padding=3)
    axes.axvline(1, color="#444444", linewidth=0.8)
    axes.set(title=title, xlim=(0, 1.2 * max(ratios)), xticks=[1], xticklabels=["Inductor"])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def draw(results, path):
    def figure_of(backend, field):
        return lambda row: row[backend][field] if field else row[backend]

    panels = [
        ("Cold start", results.get("workloads"), "cold_added", "{:.0f}x"),
        ("Step", results.get("workloads"), "step_ms", "{:.2f}x"),
        ("Kernels", results.get("kernels"), None, "{:.2f}x"),
    ]
    panels = [panel for panel in panels if panel[1]]
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "gcd", "font.size": 9}):
        figure = Figure(figsize=(4 * len(panels), 3.6), layout="constrained")
        for axes, (title, rows, field, form) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
        ):
            _panel(axes, title, rows, figure_of("gcd", field), figure_of("inductor", field), form)
        figure.suptitle(
            f"gcd's speed over Inductor's: {results['card']}, PyTorch {results['torch']}"
        )
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
