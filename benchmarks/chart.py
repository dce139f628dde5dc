"""Plots the `peers` suite of a run: `python -m benchmarks.chart RESULTS.json IMAGE.png`."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.engines import ENGINES, SCALER
from benchmarks.targets import MULTIPLICATION_SIGN

MARKERS = "osD^"
TICKS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1_000)


def draw_chart(rows: list[dict[str, Any]], image_path: Path) -> None:
    """Plot each peer's median in `rows` as a multiple of Scaler's, and save the chart to `image_path`."""
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    medians = [{name: outcome["median"] for name, outcome in row["engines"].items()} for row in rows]
    peer_names = dict.fromkeys(name for by_engine in medians for name in by_engine if name != SCALER.name)
    for name, marker in zip(peer_names, MARKERS, strict=False):
        points = [
            (by_engine[name] / by_engine[SCALER.name], row_index)
            for row_index, by_engine in enumerate(medians)
            if by_engine.get(name)
        ]
        axes.semilogx(*zip(*points, strict=True), marker, label=ENGINES[name].title, alpha=0.85)
    axes.axvline(1, color="black", label=SCALER.title)
    axes.set_yticks(range(len(rows)), [row["title"] for row in rows])
    axes.set_xticks(TICKS, [f"{tick:,}{MULTIPLICATION_SIGN}" for tick in TICKS])
    axes.set_xlabel(f"time or memory, as a multiple of {SCALER.title}'s")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(peer_names) + 1, frameon=False)
    figure.savefig(image_path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results_path", type=Path)
    parser.add_argument("image_path", type=Path)
    options = parser.parse_args()
    draw_chart(json.loads(options.results_path.read_text())["suites"]["peers"], options.image_path)


if __name__ == "__main__":
    main()
