"""`scaler worker`: runs a worker group."""

import os
import shlex
import shutil
import time

from scaler import system
from scaler.cli.options import parse_positive_integer, parse_size_option
from scaler.cli.parser import Parser
from scaler.errors import ConfigurationError
from scaler.preload import Preload
from scaler.protocol.limits import MAX_NAME_LENGTH, MAX_WORKERS
from scaler.protocol.messages import RECONNECT_SECONDS
from scaler.tags import parse_tags
from scaler.transport.address import Address
from scaler.worker.settings import GroupSettings
lazy from scaler.worker.group import obtain_token, run_group

# Long enough for a scheduler that is starting at the same time, and short enough to report a wrong address promptly.
FIRST_JOIN_TIMEOUT_SECONDS = 5.0

_HELP = """\
Run a group of workers. SIGTERM lets running tasks finish; Ctrl-C interrupts
them and returns them to the scheduler.

Example: scaler worker tcp://10.0.0.5:2345 --workers 8 --tags site:london
"""


def main(arguments: list[str]) -> None:
    parser = Parser("scaler worker", "ADDRESS [OPTIONS]", _HELP)
    add_argument = parser.add_argument
    add_argument("address", metavar="ADDRESS", help="The scheduler's address, as tcp://HOST:PORT.")
    add_argument(
        "--workers",
        type=parse_positive_integer,
        metavar="N",
        help="The number of workers. Default: one per worker id, or else one per CPU available to this process.",
    )
    add_argument("--tags", default="", metavar="A,B", help="Comma-separated tags to add to the detected ones.")
    add_argument(
        "--reserved-for",
        default="",
        metavar="A,B",
        help="Comma-separated tags to add. The workers accept only tasks that require one of them.",
    )
    add_argument(
        "--group-id", metavar="ID", help="The id that a Butler assigned. A group without one is never released."
    )
    add_argument("--worker-ids", default="", metavar="A,B", help="Comma-separated worker ids that a Butler assigned.")
    add_argument(
        "--preload",
        metavar="CODE",
        help="Code that each worker process runs before its first task: MODULE, MODULE:FUNCTION or "
        "'MODULE:FUNCTION(1, key=2)'.",
    )
    add_argument(
        "--functions",
        default="",
        metavar="A,B",
        help="Comma-separated modules whose public functions the workers offer by name.",
    )
    add_argument(
        "--command",
        metavar="PROGRAM",
        help="A command to run as each worker process instead of Python, such as 'node pricing.js'.",
    )
    add_argument("--share-gpus", action="store_true", help="Make every GPU visible to every worker.")
    add_argument(
        "--cache-memory",
        metavar="SIZE",
        help="The shared memory limit of this machine's node cache, such as 8GB.",
    )
    add_argument(
        "--lifetime",
        type=float,
        metavar="SECONDS",
        help="The time until this job or machine ends; the group drains before then. Default: from SLURM.",
    )
    add_argument(
        "--drain-seconds",
        type=float,
        metavar="SECONDS",
        help="How long before the end of its lifetime the group drains. Default: a tenth of it, at most 300.",
    )
    add_argument(
        "--spot-notice",
        choices=("ec2", "gce", "azure"),
        help="Drain when this provider announces the machine's preemption.",
    )
    add_argument(
        "--spot-notice-url",
        metavar="URL",
        help="The URL to poll for that notice, instead of the provider's metadata service.",
    )
    add_argument(
        "--reconnect-seconds",
        type=float,
        metavar="SECONDS",
        help="The timeout for reaching the scheduler. Default: 60, or 5 at startup without --group-id.",
    )
    run_worker(**parser.parse_arguments(arguments))


def run_worker(
    address: str,
    workers: int | None,
    tags: str,
    reserved_for: str,
    group_id: str | None,
    worker_ids: str,
    preload: str | None,
    functions: str,
    command: str | None,
    share_gpus: bool,
    cache_memory: str | None,
    lifetime: float | None,
    drain_seconds: float | None,
    spot_notice: str | None,
    spot_notice_url: str | None,
    reconnect_seconds: float | None,
) -> None:
    """Validate the command's options, which the parameters are named after, and run the group."""
    if workers and workers > MAX_WORKERS:
        raise ConfigurationError(f"--workers must be at most {MAX_WORKERS}, not {workers}")
    for name, seconds in ("--lifetime", lifetime), ("--drain-seconds", drain_seconds):
        if seconds is not None and not seconds > 0:
            raise ConfigurationError(f"{name} must be more than 0, not {seconds:g}")
    if reconnect_seconds is not None and not reconnect_seconds >= 0:
        raise ConfigurationError(f"--reconnect-seconds must be 0 or more, not {reconnect_seconds:g}")
    ids = tuple(id for id in worker_ids.split(",") if id)
    if ids and (len(set(ids)) != len(ids) or workers not in (None, len(ids))):
        raise ConfigurationError(f"--worker-ids must give {workers or len(ids)} different ids, one for each worker")
    if max(map(len, (group_id or "", *ids))) > MAX_NAME_LENGTH:
        raise ConfigurationError(
            f"--group-id or one of --worker-ids is longer than the limit of {MAX_NAME_LENGTH} characters"
        )
    if command and (functions or preload):
        raise ConfigurationError("--functions and --preload are for Python workers, and cannot be used with --command")
    # A Butler subtracts the startup time from --lifetime, so its groups are exempt.
    if drain_seconds and lifetime and drain_seconds >= lifetime and not group_id:
        raise ConfigurationError("--drain-seconds must be less than --lifetime, or the group would take no task")
    lifetime = lifetime or _read_slurm_remaining_seconds()
    if drain_seconds and not lifetime:
        raise ConfigurationError(
            "--drain-seconds needs --lifetime, because it is measured back from the end of the lifetime"
        )
    if spot_notice_url and not spot_notice:
        raise ConfigurationError("--spot-notice-url needs --spot-notice, which names the provider")
    timeout_seconds = RECONNECT_SECONDS if reconnect_seconds is None else reconnect_seconds
    settings = GroupSettings(
        scheduler=Address.parse(address),
        worker_count=workers or len(ids) or system.get_cpu_count(),
        tags=parse_tags(tags),
        reserved_for=parse_tags(reserved_for),
        group_id=group_id,
        worker_ids=ids,
        share_gpus=share_gpus,
        cache_bytes=parse_size_option("--cache-memory", cache_memory),
        search_path=[os.getcwd()],
        preload=Preload.from_hook(preload) if preload else None,
        function_modules=tuple(name.strip() for name in functions.split(",") if name.strip()),
        command=_parse_command(command),
        lifetime_seconds=lifetime,
        drain_seconds=drain_seconds,
        spot_notice=(spot_notice, spot_notice_url) if spot_notice else None,
        first_join_timeout_seconds=timeout_seconds
        if group_id or reconnect_seconds is not None
        else FIRST_JOIN_TIMEOUT_SECONDS,
        reconnect_seconds=timeout_seconds,
    )
    run_group(settings, obtain_token(settings.scheduler, settings.first_join_timeout_seconds))


def _read_slurm_remaining_seconds() -> float | None:
    """Return the seconds until $SLURM_JOB_END_TIME. None if it is unset, or has passed because the job was extended."""
    end_time = os.environ.get("SLURM_JOB_END_TIME", "")
    seconds = int(end_time) - time.time() if end_time.isdecimal() else 0
    return seconds if seconds > 0 else None


def _parse_command(text: str | None) -> tuple[str, ...]:
    try:
        arguments = () if text is None else tuple(shlex.split(text))
    except ValueError as error:
        raise ConfigurationError(f"--command {text!r} cannot be split into words: {error}") from None
    if text is not None and not (arguments and shutil.which(arguments[0])):
        raise ConfigurationError(f"--command {text!r} does not begin with a program that can be run")
    return arguments
