"""Formats the comparison as tables and a chart. Every mean over scenarios is geometric."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.scaling.baselines import BASELINES, Baseline
from benchmarks.scaling.comparison import MARGIN, Comparison, Curve, compute_dominance, compute_wait_ratio
from benchmarks.scaling.workloads import SHAPES
from benchmarks.scaling.world import Result


def compute_mean_curve(comparisons: Sequence[Comparison], select_curve: Callable[[Comparison], Curve]) -> Curve:
    """Return the geometric mean of the curves that `select_curve` takes from `comparisons`, per second of work."""
    return {
        setting: Result(
            geometric_mean(select_curve(comparison)[setting].wait_seconds for comparison in comparisons),
            geometric_mean(
                select_curve(comparison)[setting].cost_seconds / comparison.work_seconds for comparison in comparisons
            ),
        )
        for setting in select_curve(comparisons[0])
    }


def _compute_baseline_curves(comparisons: Sequence[Comparison]) -> dict[str, Curve]:
    return {
        name: compute_mean_curve(comparisons, lambda comparison, name=name: comparison.baselines[name])
        for name in comparisons[0].baselines
    }


def print_tables(comparisons: Sequence[Comparison]) -> None:
    scaler_curve = compute_mean_curve(
        comparisons, lambda comparison: {tenths / 10: comparison.scaler_curve[tenths / 10] for tenths in range(11)}
    )
    _print_table(
        ["Responsiveness", *(f"{setting:g}" for setting in scaler_curve)],
        [
            ["Cost, against 0", *(f"{cost / scaler_curve[0].cost_seconds:.2f}" for _, cost in scaler_curve.values())],
            ["Wait (s)", *(f"{wait:.3g}" for wait, _ in scaler_curve.values())],
        ],
    )
    _print_table(
        [
            "Baseline",
            "Ours",
            "Bound",
            "Scenarios where the bound is over 0.5",
            "Ours on the others",
            "Ours on the chart",
        ],
        (
            [*_format_ratios(comparisons, baseline), f"{_compute_chart_ratio(comparisons, baseline):.2f}"]
            for baseline in BASELINES
        ),
    )
    _print_table(
        ["Ours (bound)", *(baseline.name for baseline in BASELINES), "Greatest lead of any baseline"],
        (
            [
                shape,
                *("{1} ({2})".format(*_format_ratios(selected, baseline)) for baseline in BASELINES),
                f"{max(0, _find_max_dominance(selected).fraction):.0%}",
            ]
            for shape, selected in _group_by_shape(comparisons).items()
        ),
    )
    dominances = {str(comparison.scenario): _find_max_dominance([comparison]) for comparison in comparisons}
    _print_table(
        ["Scenario", "Baseline", "Its lead", "Over our setting"],
        (
            [title, best.baseline_name, f"{best.fraction:.0%}", f"{best.our_setting:g}"]
            for title, best in dominances.items()
            if best.fraction > MARGIN
        ),
    )


def _group_by_shape(comparisons: Sequence[Comparison]) -> dict[str, list[Comparison]]:
    return {shape: [comparison for comparison in comparisons if comparison.scenario.shape == shape] for shape in SHAPES}


def _format_ratios(comparisons: Sequence[Comparison], baseline: type[Baseline]) -> list[str]:
    """Return a row of the waits in `comparisons` at the cost of the default of `baseline`, as fractions of its wait."""
    pairs = [(comparison, comparison.baselines[baseline.name][baseline.default]) for comparison in comparisons]
    halvable = [
        comparison.get_wait_ratio(result)
        for comparison, result in pairs
        if comparison.get_lower_bound_ratio(result) <= 0.5
    ]
    return [
        baseline.name,
        f"{geometric_mean(comparison.get_wait_ratio(result) for comparison, result in pairs):.2f}",
        f"{geometric_mean(comparison.get_lower_bound_ratio(result) for comparison, result in pairs):.2f}",
        f"{len(pairs) - len(halvable)} of {len(pairs)}",
        f"{geometric_mean(halvable):.2f}" if halvable else "",
    ]


def _compute_chart_ratio(comparisons: Sequence[Comparison], baseline: type[Baseline]) -> float:
    """Return our wait relative to `baseline`, with one responsiveness for all of a workload's `comparisons`."""
    return geometric_mean(
        compute_wait_ratio(
            _compute_baseline_curves(selected)[baseline.name][baseline.default],
            compute_mean_curve(selected, attrgetter("scaler_curve")),
        )
        for selected in _group_by_shape(comparisons).values()
    )


class _Dominance(NamedTuple):
    fraction: float
    our_setting: float
    baseline_name: str


def _find_max_dominance(comparisons: Sequence[Comparison]) -> _Dominance:
    """Return the maximum dominance of any baseline setting over any Scaler setting, each fixed across `comparisons`."""
    scaler_curve = compute_mean_curve(comparisons, attrgetter("scaler_curve"))
    return max(
        _Dominance(*compute_dominance(result, scaler_curve), f"{name} at {setting:g}")
        for name, curve in _compute_baseline_curves(comparisons).items()
        for setting, result in curve.items()
    )


def _print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def draw_chart(comparisons: Sequence[Comparison], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {"all workloads": list(comparisons)} | _group_by_shape(comparisons)
    figure = Figure(figsize=(14, 7.5), layout="constrained")
    for axes, (title, selected) in zip(figure.subplots(2, 4).flat, panels.items(), strict=True):
        for baseline, curve in zip(BASELINES, _compute_baseline_curves(selected).values(), strict=True):
            label = f"{baseline.name} ({baseline.parameter_name})"
            [line] = axes.loglog(*_get_coordinates(*curve.values()), ".-", linewidth=1, label=label)
            axes.plot(*_get_coordinates(curve[baseline.default]), "o", color=line.get_color())
        curve = compute_mean_curve(selected, attrgetter("scaler_curve"))
        axes.loglog(*_get_coordinates(*curve.values()), "k.-", linewidth=2, label="Scaler (responsiveness)")
        axes.plot(*_get_coordinates(curve[0.5]), "ko")
        axes.set_title(title)
        axes.tick_params(which="minor", labelbottom=False, labelleft=False)
        axes.set_xticks(ticks := _list_ticks(*axes.get_xlim()), [f"{tick:g}" for tick in ticks])
        axes.grid(alpha=0.3)
    figure.supxlabel("worker-seconds paid for ÷ seconds of work (large dots are defaults)")
    figure.supylabel("mean wait (s)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def _get_coordinates(*results: Result) -> tuple[list[float], list[float]]:
    return [result.cost_seconds for result in results], [result.wait_seconds for result in results]


def _list_ticks(lowest: float, highest: float) -> list[int]:
    return [tick for power in range(7) for step in (1, 2, 3, 5) if lowest <= (tick := step * 10**power) <= highest]
