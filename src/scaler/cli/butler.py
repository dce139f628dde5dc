"""`scaler butler`: run the Butler, list or remove its groups, or check a third-party Butler."""

import asyncio
from pathlib import Path
from textwrap import fill

from scaler.butler.backend import BackendError, format_error
from scaler.butler.configuration import load_all_provisioners, load_configuration, parse_butler_address
from scaler.butler.group_sizing import make_shape
from scaler.butler.service import Service
from scaler.cli.parser import HELP_COLUMNS, Parser, format_command_list
from scaler.errors import ConfigurationError, ScalerError
from scaler.spelling import format_unknown_name
from scaler.tags import parse_tags
from scaler.transport.credentials import derive_butler_credential, load_token
lazy from scaler.butler.check import CheckResult, check_butler
lazy from scaler.butler.server import serve

DEFAULT_URL = "http://127.0.0.1:2346"

_HELP = """\
Start and stop worker groups for a scheduler, from the pools of a file.

Ctrl-C and SIGTERM leave the groups running, for the next Butler to adopt.
SIGUSR1 releases them first.

Example: scaler butler examples/local.toml
"""
_SUMMARIES = {
    "check": "Check a Butler against the webhook contract. This starts a few groups, and releases them.",
    "clean": "Stop and remove every group of the pools of a file, busy or not.",
    "groups": "List the groups that exist at the providers for the pools of a file.",
    "render": "Print what would be submitted for one group of each pool. Nothing is started.",
}


def main(arguments: list[str]) -> None:
    match arguments:
        case ["check", *subcommand_arguments]:
            parser = _make_parser("check", "URL [OPTIONS]", example="http://127.0.0.1:2346 --tags gpu:nvidia")
            parser.add_argument("url", metavar="URL", help="The Butler's address, such as http://127.0.0.1:2346.")
            parser.add_argument("--tags", default="", metavar="A,B", help="Comma-separated tags that it serves.")
            run_checks(**parser.parse_arguments(subcommand_arguments))
        case ["clean", *subcommand_arguments]:
            parser = _make_parser("clean", "FILE", example="examples/slurm.toml")
            _add_file_argument(parser)
            remove_groups(**parser.parse_arguments(subcommand_arguments))
        case ["groups", *subcommand_arguments]:
            parser = _make_parser("groups", "FILE", example="examples/slurm.toml")
            _add_file_argument(parser)
            print_groups(**parser.parse_arguments(subcommand_arguments))
        case ["render", *subcommand_arguments]:
            parser = _make_parser("render", "FILE [OPTIONS]", example="examples/slurm.toml --pool gpu")
            _add_file_argument(parser)
            parser.add_argument("--pool", metavar="NAME", help="Print only this pool.")
            render_pools(**parser.parse_arguments(subcommand_arguments))
        case _:
            parser = Parser("scaler butler", "[COMMAND] FILE [OPTIONS]", f"{_HELP}\n{format_command_list(_SUMMARIES)}")
            _add_file_argument(parser)
            parser.add_argument(
                "--address",
                metavar="URL",
                help=f"The listen address, as http://HOST:PORT. Default: the file's, or else {DEFAULT_URL}.",
            )
            if len(arguments) > 1 and not any(argument.startswith("-") for argument in arguments[:2]):
                parser.reject_unknown_name("command", arguments[0], _SUMMARIES)
            run_butler(**parser.parse_arguments(arguments))


def _make_parser(name: str, usage: str, example: str) -> Parser:
    command = f"scaler butler {name}"
    return Parser(command, usage, f"{fill(_SUMMARIES[name], HELP_COLUMNS)}\n\nExample: {command} {example}")


def _add_file_argument(parser: Parser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="The TOML file that describes the scheduler and the pools."
    )


def run_butler(file: Path, address: str | None) -> None:
    """Serve the pools of `file`. `address` overrides the listen address that `file` sets."""
    configuration = load_configuration(file)
    url = address or configuration.butler.address or DEFAULT_URL
    asyncio.run(serve(configuration, parse_butler_address(url), load_token()))


def run_checks(url: str, tags: str) -> None:
    """Print the conformance results of the Butler at `url`, requesting groups with the comma-separated `tags`."""
    verdicts = []

    def print_result(result: CheckResult) -> None:
        verdicts.append(result.verdict)
        print(f"{result.verdict:<6}{result.rule}{': ' if result.detail else ''}{result.detail}")

    asyncio.run(check_butler(url, derive_butler_credential(load_token()), parse_tags(tags), print_result))
    if "wrong" in verdicts:
        raise ScalerError(f"the Butler at {url} fails {verdicts.count('wrong')} of {len(verdicts)} checks")


def render_pools(file: Path, pool: str | None) -> None:
    """Print what would be submitted for one group of `pool`, or of each pool in `file` if `pool` is None."""
    provisioners = {provisioner.pool.name: provisioner for provisioner in load_configuration(file).provisioners}
    if pool is not None and pool not in provisioners:
        raise ConfigurationError(format_unknown_name("pool", pool, provisioners))
    for provisioner in provisioners.values() if pool is None else [provisioners[pool]]:
        shape = make_shape(provisioner, provisioner.pool.workers)
        # A ticket signed with the real token would give readers of this output access to the cluster.
        launch = provisioner.build_launch(
            provisioner.scope.make_group_id("example"), shape.worker_count, shape.tags, token="example"
        )
        heading = f"# pool {provisioner.pool.name!r} ({provisioner.pool.backend})\n" if pool is None else ""
        print(heading + provisioner.backend.render(launch).rstrip("\n"))


def print_groups(file: Path) -> None:
    """Print the provider listing of each pool in `file`."""
    errors = []
    for provisioner in load_all_provisioners(load_configuration(file)):
        try:
            for sighting in provisioner.list_groups():
                print(f"{sighting.group_id}  {sighting.state:<8}  {provisioner.pool.name}  {sighting.reason}".rstrip())
        except Exception as error:
            errors.append(f"cannot list pool {provisioner.pool.name}: {format_error(error)}")
    if errors:
        raise BackendError("\n".join(errors))


def remove_groups(file: Path) -> None:
    """Stop and delete every group of the pools in `file`."""

    async def release_all() -> None:
        async with Service(load_all_provisioners(load_configuration(file)), load_token()) as service:
            await service.release_all()

    asyncio.run(release_all())
