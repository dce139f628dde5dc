"""Renders a cluster's status as one terminal screen, for `scaler top`."""

from collections.abc import Iterable

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from scaler.monitor.text import escape_unprintable, format_summary
from scaler.protocol.status import FunctionStatus, GroupStatus, Status

BAR_WIDTH = 16
MAX_COLUMN_WIDTH = 24
HEADING_LINES = 5
TABLE_OVERHEAD_LINES = 3  # a table's overhead: a blank line, the header, and the count of omitted rows

type Row = tuple[str, ...]


def render_screen(address: str, status: Status, tasks_per_second: float | None, height: int) -> RenderableType:
    """Render `status` and `tasks_per_second` for the scheduler at `address`, in at most `height` lines."""
    throughput = "" if tasks_per_second is None else f"  {tasks_per_second:,.0f} tasks/s"
    # Tables may be truncated, so active functions and groups in a transitional state sort first.
    functions = sorted(status.functions, key=lambda function: bool(function.waiting or function.running))[::-1]
    groups = sorted(status.groups, key=lambda group: (group.state == "running", -group.busy_workers))
    tables: dict[Row, list[Row]] = {
        ("Function", "Progress", ">Waiting", ">Running", ">Done", ">Failed"): list(
            map(_format_function_row, functions)
        ),
        ("Queue", ">Tasks", "Reason"): [
            (", ".join(queue.tags) or "no tags", f"{queue.queued:,}", queue.reason) for queue in status.queues
        ],
        ("Group", "State", ">Busy", ">Memory", "Tags"): list(map(_format_group_row, groups)),
        ("Butler", "Error"): [(butler.url, butler.problem) for butler in status.butlers if butler.problem],
        ("Failed function", ">Tasks", "Latest error"): [
            (failure.function, f"{failure.count:,}", failure.message) for failure in status.failures
        ],
    }
    tables = {columns: rows for columns, rows in tables.items() if rows}
    free_lines = height - HEADING_LINES - TABLE_OVERHEAD_LINES * len(tables)
    row_limits = {}
    for index, columns in enumerate(sorted(tables, key=lambda columns: len(tables[columns]))):
        row_limits[columns] = min(len(tables[columns]), max(1, free_lines // (len(tables) - index)))
        free_lines -= row_limits[columns]
    parts: list[RenderableType] = [
        _render_line(f"Scaler at {address}{throughput}", "bold"),
        *map(_render_line, format_summary(status)),
    ]
    for columns, rows in tables.items():
        parts += ["", _render_table(columns, rows[: row_limits[columns]])]
        if omitted_count := len(rows) - row_limits[columns]:
            parts.append(_render_line(f"and {omitted_count:,} more", "dim"))
    return Group(*parts)


def _format_function_row(function: FunctionStatus) -> Row:
    finished_count = function.done + function.failed + function.cancelled
    filled_width = BAR_WIDTH * finished_count // max(1, finished_count + function.waiting + function.running)
    counts = function.waiting, function.running, function.done, function.failed
    return function.name, ("#" * filled_width).ljust(BAR_WIDTH, "."), *(f"{count:,}" for count in counts)


def _format_group_row(group: GroupStatus) -> Row:
    busy = f"{group.busy_workers}/{len(group.workers) or group.expected_workers}"
    memory = f"{group.memory_bytes / group.memory_limit_bytes:.0%}" if group.memory_limit_bytes else ""
    return _truncate_group_id(group.id), group.state, busy, memory, group.reason or ", ".join(group.tags)


def _truncate_group_id(group_id: str) -> str:
    """Truncate `group_id` on the left, because generated ids share a prefix."""
    return group_id if len(group_id) <= MAX_COLUMN_WIDTH else "..." + group_id[3 - MAX_COLUMN_WIDTH :]


def _render_line(text: str, style: str = "") -> Text:
    return Text(escape_unprintable(text), style, no_wrap=True, overflow="ellipsis")


def _render_table(columns: Row, rows: Iterable[Row]) -> Table:
    """Render `rows` under `columns`. A heading that starts with ">" marks a numeric, right-aligned column."""
    table = Table(box=None, pad_edge=False, expand=True, header_style="bold cyan")
    for index, name in enumerate(columns):
        is_numeric = name.startswith(">")
        # The last column expands, unless it is numeric. Then the first one does.
        is_expanding = index == (0 if columns[-1].startswith(">") else len(columns) - 1)
        table.add_column(
            name.removeprefix(">"),
            justify="right" if is_numeric else "left",
            no_wrap=True,
            ratio=1 if is_expanding else None,
            max_width=None if is_expanding else MAX_COLUMN_WIDTH,
        )
    for row in rows:
        table.add_row(*map(_render_line, row))
    return table
