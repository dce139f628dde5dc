"""`scaler top`: display a cluster's status in the terminal, refreshed periodically."""

import signal
import sys
import time
from contextlib import suppress

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from scaler.cli.parser import Parser
from scaler.cli.status import fetch_status
from scaler.errors import ConfigurationError, DisconnectedError
from scaler.monitor.terminal import render_screen
from scaler.monitor.text import escape_unprintable
from scaler.protocol.status import Status
from scaler.transport.address import Address

# Each refresh uses scheduler CPU time, so the interval has a lower bound.
MIN_INTERVAL_SECONDS = 0.1
MAX_INTERVAL_SECONDS = 86_400
NON_TERMINAL_HEIGHT = 200

_HELP = """\
Monitor a cluster in the terminal until Ctrl-C. If the output is not a terminal,
print the status once.

Example: scaler top tcp://127.0.0.1:2345
"""


def main(arguments: list[str]) -> None:
    parser = Parser("scaler top", "ADDRESS [OPTIONS]", _HELP)
    parser.add_argument("address", metavar="ADDRESS", help="The scheduler's address, as tcp://HOST:PORT.")
    parser.add_argument(
        "--interval",
        type=float,
        default=1.0,
        metavar="SECONDS",
        help="The refresh interval. Default: %(default)g.",
    )
    monitor_cluster(**parser.parse_arguments(arguments))


def monitor_cluster(address: str, interval: float) -> None:
    """Display the status of the scheduler at `address` every `interval` seconds, or once if stdout is no terminal."""
    if not MIN_INTERVAL_SECONDS <= interval <= MAX_INTERVAL_SECONDS:
        limits = f"{MIN_INTERVAL_SECONDS} to {MAX_INTERVAL_SECONDS}"
        raise ConfigurationError(f"--interval must be from {limits} seconds, not {interval:g}")
    scheduler_address, console = Address.parse(address), Console()
    status = fetch_status(scheduler_address)
    if sys.stdout.isatty() and not console.is_dumb_terminal:
        for signal_number in signal.SIGINT, signal.SIGTERM:  # both must restore the terminal
            signal.signal(signal_number, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            _run_refresh_loop(scheduler_address, status, interval, console)
    else:
        console.print(render_screen(str(scheduler_address), status, None, NON_TERMINAL_HEIGHT))


def _run_refresh_loop(address: Address, status: Status, interval_seconds: float, console: Console) -> None:
    """Draw `status` on `console`, then refresh it from `address` every `interval_seconds`, forever."""
    fetched_at = time.monotonic()
    view: RenderableType = render_screen(str(address), status, None, console.height)
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(view, refresh=True)
            time.sleep(interval_seconds)
            try:
                new_status = fetch_status(address)
            except DisconnectedError as error:
                error_line = Text(escape_unprintable(f"{error}; retrying"), "bold red")
                view = Group(error_line, render_screen(str(address), status, None, console.height - 1))
                continue
            now = time.monotonic()
            done_count = max(0, new_status.tasks.done - status.tasks.done)  # a scheduler restart resets the counter
            tasks_per_second = done_count / (now - fetched_at)
            status, fetched_at = new_status, now
            view = render_screen(str(address), status, tasks_per_second, console.height)
