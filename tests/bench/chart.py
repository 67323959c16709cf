"""Draws the speed-ups over Inductor. As a script, it takes the JSON results and an SVG file."""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from report import start_ratios, step_ratios

GAIN, LOSS = "#2a7ab0", "#c4543a"


def _panel(axes, title, rows, form):
    ratios = list(rows.values())
    bars = axes.barh(list(rows), ratios, color=[GAIN if r >= 1 else LOSS for r in ratios])
    axes.bar_label(bars, fmt=form, padding=3)
    axes.axvline(1, color="#444444", linewidth=0.8)
    axes.set(title=title, xlim=(0, 1.2 * max(ratios)), xticks=[1], xticklabels=["Inductor"])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def draw(results, path):
    kernels = results.get("kernels", {}).items()
    panels = [
        ("Cold start", start_ratios(results["starts"], "cold_added"), "{:.0f}x"),
        ("A later first step", start_ratios(results["restarts"], "first_step"), "{:.1f}x"),
        ("Step", step_ratios(results["steps"]), "{:.2f}x"),
        (
            "Kernels",
            {k: r["inductor"] / r["gcd"] for k, r in kernels if "inductor" in r},
            "{:.2f}x",
        ),
    ]
    panels = [panel for panel in panels if panel[1]]
    if not panels:
        sys.exit("nothing to draw: no workload was timed under both gcd and Inductor")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "gcd", "font.size": 9}):
        height = 1 + 0.22 * max(len(rows) for _, rows, _ in panels)
        figure = Figure(figsize=(4 * len(panels), height), layout="constrained")
        for axes, panel in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
        ):
            _panel(axes, *panel)
        figure.suptitle(
            f"gcd's speed over Inductor's: {results['card']}, PyTorch {results['torch']}"
        )
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
