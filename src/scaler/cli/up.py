"""`scaler up`: run and supervise the scheduler and the Butler that a configuration file describes."""

import logging
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from scaler.butler.configuration import SchedulerSettings, format_butler_url, load_configuration, parse_butler_address
from scaler.butler.service import RELEASE_ALL_SIGNAL
from scaler.cli.options import STORAGE_VARIABLE
from scaler.cli.parser import Parser
from scaler.cluster.supervisor import Service, SupervisedProcess, Supervisor
from scaler.errors import ScalerError
from scaler.system.processes import describe_exit, exec_in_new_session
from scaler.transport.address import Address
from scaler.transport.credentials import load_token

logger = logging.getLogger(__name__)

STARTUP_POLL_SECONDS = 0.05
MAX_RESTART_DELAY_SECONDS = 10.0  # well below the 60 s for which groups try to reconnect

_SCALER = [sys.executable, "-m", "scaler"]

_HELP = """\
Run the scheduler and the Butler of a configuration file, and restart them if
they exit. Ctrl-C releases every group.

Example: scaler up examples/local.toml
"""


def main(arguments: list[str]) -> None:
    parser = Parser("scaler up", "FILE", _HELP)
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="The TOML file that describes the scheduler and the pools."
    )
    run_cluster(**parser.parse_arguments(arguments))


def run_cluster(file: Path) -> None:
    """Supervise the Butler and the scheduler that `file` configures until a stop signal, then release all groups."""
    configuration = load_configuration(file)
    load_token()
    scheduler_address = Address.parse(configuration.scheduler.address)
    # Binding both addresses first proves that no other cluster uses them. Its groups would be mistaken for this one's.
    requested_address = parse_butler_address(configuration.butler.address or "http://127.0.0.1:0")
    with scheduler_address.listen(), requested_address.listen() as listener:
        butler_address = requested_address.with_bound_port(listener)

    path, butler_authority = str(file.resolve()), str(butler_address).removeprefix("tcp://")
    run_butler = partial(_exec_subcommand, ["butler", path, f"--address={butler_authority}"], {})
    # A storage URL may contain a password, and other users can read command lines.
    variables = {STORAGE_VARIABLE: configuration.scheduler.storage} if configuration.scheduler.storage else {}
    scheduler_arguments = _build_scheduler_arguments(configuration.scheduler, format_butler_url(butler_address))
    run_scheduler = partial(_exec_subcommand, scheduler_arguments, variables)
    services = {
        butler_address: Service("Butler", run_butler, RELEASE_ALL_SIGNAL),
        scheduler_address: Service("scheduler", run_scheduler, signal.SIGINT),
    }

    supervisor = Supervisor(MAX_RESTART_DELAY_SECONDS)
    children: list[SupervisedProcess] = []
    try:
        for address, service in services.items():
            if not supervisor.is_stopping:
                children.append(supervisor.start(service))
                _wait_until_listening(supervisor, children[-1], address)
        supervisor.run()
        logger.info("stopping")
    finally:
        with closing(supervisor):
            for child in children:
                supervisor.stop(child)
        # A Butler that exits cleanly has released its groups.
        if children and children[0].exit_code != 0 and subprocess.run([*_SCALER, "butler", "clean", path]).returncode:
            raise ScalerError(f"some groups may still be running: run `scaler butler clean {file}`")


def _exec_subcommand(arguments: list[str], variables: dict[str, str]) -> None:
    """Replace this process with `scaler` and `arguments`, adding `variables` to the environment."""
    # In a new session it gets no Ctrl-C from the terminal, so the supervisor controls the stop order.
    exec_in_new_session([*_SCALER, *arguments], variables, inherited_descriptors=[1, 2])


def _wait_until_listening(supervisor: Supervisor, child: SupervisedProcess, address: Address) -> None:
    """Wait until `child` listens on `address` or `supervisor` is stopping. An earlier exit raises ScalerError."""
    while not supervisor.is_stopping:
        if child.exit_code is not None:
            raise ScalerError(f"the {child.service.name} could not start: it {describe_exit(child.exit_code)}")
        with suppress(OSError), socket.create_connection(address, timeout=1):
            return
        supervisor.handle_events(STARTUP_POLL_SECONDS)


def _build_scheduler_arguments(settings: SchedulerSettings, builtin_butler_url: str) -> list[str]:
    """Return the subcommand and options for `settings`, with `builtin_butler_url` as the first Butler."""
    options = {
        "responsiveness": settings.responsiveness,
        "compression": settings.compression,
        "dashboard": settings.dashboard,
    }
    return [
        "scheduler",
        settings.address,
        *(f"--butler={url}" for url in [builtin_butler_url, *settings.butlers]),
        *(f"--{name}={value}" for name, value in options.items() if value is not None),
    ]
