"""Compares the medians of one run with their targets, and writes them as tables and as JSON."""

import json
import os
import platform
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks.adapters import WORKER_COUNT
from benchmarks.engines import ENGINES, SCALER, Engine
from benchmarks.runner import Outcome
from benchmarks.targets import MULTIPLICATION_SIGN, Medians
from benchmarks.workload import Workload

TARGET_STATUS_LABELS = {True: "[green]yes[/]", False: "[red]no[/]", None: ""}


@dataclass(frozen=True)
class Row:
    """The outcomes of one workload on every engine that ran it."""

    workload: Workload
    outcomes: Mapping[Engine, Outcome]
    ratio: float | None
    """The lowest median among the peers, divided by Scaler's median."""
    is_target_met: bool | None


def build_rows(outcomes: Mapping[Workload, Mapping[Engine, Outcome]]) -> list[Row]:
    """Return a row for each workload in `outcomes`, which must belong to one suite, with its target evaluated."""
    medians = {
        workload.name: {engine: outcome.median for engine, outcome in by_engine.items() if outcome.median is not None}
        for workload, by_engine in outcomes.items()
    }
    scaler_medians = {name: by_engine[SCALER] for name, by_engine in medians.items() if SCALER in by_engine}
    rows = []
    for workload, by_engine in outcomes.items():
        scaler_median = scaler_medians.get(workload.name)
        peer_medians = (median for engine, median in medians[workload.name].items() if engine.is_peer)
        best_peer_median = min(peer_medians, default=None)
        ratio = best_peer_median / scaler_median if scaler_median and best_peer_median else None
        is_target_met = None
        if workload.target and scaler_median is not None:
            is_target_met = workload.target.is_met(Medians(scaler_median, best_peer_median, scaler_medians))
        rows.append(Row(workload, by_engine, ratio, is_target_met))
    return rows


def format_outcome(outcome: Outcome | None) -> str:
    if outcome is None:
        return ""
    return "failed" if outcome.median is None else _format_number(outcome.median)


def print_tables(rows_by_suite: Mapping[str, Sequence[Row]], markdown: bool) -> None:
    """Print one table per suite of `rows_by_suite`, as Markdown if `markdown` is true, and describe the machine."""
    # Line wrapping would break a Markdown table, and is unnecessary for a file or a pipe.
    console = Console(width=1_000 if markdown or not sys.stdout.isatty() else None, highlight=False)
    for suite_name, rows in rows_by_suite.items():
        console.print(f"\n## {suite_name}\n" if markdown else f"\n[bold]{suite_name}[/]")
        console.print(_make_table(rows, box.MARKDOWN if markdown else box.SIMPLE_HEAD))
    console.print("{workers} workers, {cores} cores, Python {python}, {system}.".format_map(_describe_environment()))
    engines = {engine for rows in rows_by_suite.values() for row in rows for engine in row.outcomes}
    for engine in ENGINES.values():
        if engine in engines and engine.python_version:
            console.print(f"{engine.title} ran on Python {engine.python_version}.")


def save_json(rows_by_suite: Mapping[str, Sequence[Row]], path: Path) -> None:
    suites = {suite_name: [_serialize_row(row) for row in rows] for suite_name, rows in rows_by_suite.items()}
    path.write_text(json.dumps({**_describe_environment(), "suites": suites}, indent=2))


def _make_table(rows: Sequence[Row], box_style: box.Box) -> Table:
    """Return a table of `rows` drawn with `box_style`, omitting empty columns."""
    engines = [engine for engine in ENGINES.values() if any(engine in row.outcomes for row in rows)]
    columns = {engine.title: [format_outcome(row.outcomes.get(engine)) for row in rows] for engine in engines}
    columns["Best peer / Scaler"] = [
        _format_number(row.ratio) + MULTIPLICATION_SIGN if row.ratio else "" for row in rows
    ]
    columns["Target"] = [str(row.workload.target or "") for row in rows]
    columns["Met"] = [TARGET_STATUS_LABELS[row.is_target_met] for row in rows]
    nonempty_columns = {header: cells for header, cells in columns.items() if any(cells)}

    table = Table("Workload", *(Column(header, justify="right") for header in nonempty_columns), box=box_style)
    for row, *cells in zip(rows, *nonempty_columns.values(), strict=True):
        table.add_row(f"{row.workload.title} ({row.workload.unit})", *cells)
    return table


def _format_number(number: float) -> str:
    decimals = 2 if number < 10 else 1 if number < 100 else 0
    return f"{number:,.{decimals}f}"


def _describe_environment() -> dict[str, Any]:
    return {
        "workers": WORKER_COUNT,
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def _serialize_row(row: Row) -> dict[str, Any]:
    return {
        "workload": row.workload.name,
        "title": row.workload.title,
        "unit": row.workload.unit,
        "engines": {
            engine.name: {"pins": engine.pins, "median": outcome.median, **vars(outcome)}
            for engine, outcome in row.outcomes.items()
        },
        "ratio": row.ratio,
        "target": row.workload.target and str(row.workload.target),
        "met": row.is_target_met,
    }
