"""The `scaler` command. Each subcommand is a module with a `main` function, imported on demand."""

import io
import os
import sys
from importlib import import_module
lazy import logging

from scaler import __version__
from scaler.cli.parser import Parser, format_command_list
from scaler.errors import ScalerError

INTERRUPTED_EXIT_CODE = 130  # 128 + SIGINT, as shells report it

_HELP = """\
Run Python functions on a laptop, a batch cluster or a cloud.

Example: scaler demo

Example: scaler scheduler tcp://127.0.0.1:2345
         and, in another terminal, scaler worker tcp://127.0.0.1:2345

Every process needs the cluster's token: $SCALER_TOKEN, or else the file
~/.config/scaler/token, which the first scheduler generates. Each command has
its own --help.
"""
# Listed here so that `scaler --help` imports no subcommand.
_SUMMARIES = {
    "demo": "Price an option book by Monte Carlo on a local cluster, and check it against the closed form.",
    "scheduler": "Run a scheduler and the built-in object store.",
    "worker": "Run a group of workers.",
    "store": "Run the built-in object store as a standalone server.",
    "status": "Show a cluster's workers and tasks, and why queued tasks have not started.",
    "top": "Monitor a cluster in the terminal.",
    "butler": "Run a Butler, which starts and stops worker groups, or inspect one.",
    "up": "Run a scheduler and a Butler from one file, as an autoscaling cluster.",
}
_COMMANDS_WITHOUT_LOGGING = ("status", "top")  # importing logging would add 10% to their run time


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Tags and names may contain characters that the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        _dispatch_command(sys.argv[1:])
    except ScalerError as error:
        sys.exit(f"scaler: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_EXIT_CODE)
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


def _dispatch_command(arguments: list[str]) -> None:
    """Run the subcommand that `arguments` name, or print the top-level help."""
    if arguments and arguments[0] in _SUMMARIES:
        if arguments[0] not in _COMMANDS_WITHOUT_LOGGING:
            _configure_logging()
        import_module(f"scaler.cli.{arguments[0]}").main(arguments[1:])
        return
    parser = Parser("scaler", "COMMAND", f"{_HELP}\n{format_command_list(_SUMMARIES)}")
    parser.add_argument("--version", action="version", version=__version__, help="Show the version.")
    if arguments and not arguments[0].startswith("-"):
        parser.reject_unknown_name("command", arguments[0], _SUMMARIES)
    parser.parse_arguments(arguments)
    parser.print_help()


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("scaler")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
