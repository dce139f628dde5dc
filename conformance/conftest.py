import os
import secrets
from contextlib import ExitStack

import pytest

from conformance.probe import find_program_error
from conformance.programs import COMMANDS, FUNCTIONS_DIRECTORY, WORKER_OPTIONS
from scaler import Client
from scaler.errors import ScalerError
from tests.support import get_status, run_scaler, run_scheduler_command, wait_until

THIRD_PARTY = "third-party"


def pytest_addoption(parser):
    parser.addoption("--worker-command", help="test this worker program instead of the built-in ones")
    parser.addoption(
        "--scheduler", help="use this idle scheduler, whose token is in $SCALER_TOKEN, instead of starting one"
    )


def pytest_generate_tests(metafunc):
    if "language" in metafunc.fixturenames:
        metafunc.parametrize(
            "language", [THIRD_PARTY] if metafunc.config.getoption("--worker-command") else WORKER_OPTIONS
        )


def abort_session(reason):
    """Stop pytest with `reason`, which would otherwise fail every case, most of them after a timeout."""
    pytest.exit(reason, pytest.ExitCode.TESTS_FAILED)


@pytest.fixture(scope="session")
def worker_options(request):
    """The `scaler worker` option that starts each language's worker."""
    third_party_command = request.config.getoption("--worker-command")
    for command in [*COMMANDS.values(), *([third_party_command] if third_party_command else [])]:
        if error_message := find_program_error(command):
            abort_session(f"{command}: {error_message}")
    return WORKER_OPTIONS | ({THIRD_PARTY: f"--command={third_party_command}"} if third_party_command else {})


@pytest.fixture(scope="session")
def scheduler_address(request, tmp_path_factory):
    if address := request.config.getoption("--scheduler"):
        try:
            Client(address).disconnect()
        except ScalerError as error:
            abort_session(str(error))
        yield address
        return
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SCALER_")]:
            patch.delenv(name)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("configuration")))
        patch.setenv("SCALER_TOKEN", secrets.token_hex(32))
        with run_scheduler_command() as address:
            yield address


@pytest.fixture(scope="session")
def address(worker_options, scheduler_address):
    """The address of a cluster with two workers per language, tagged `language:NAME`."""
    with ExitStack() as stack:
        for language, option in worker_options.items():
            arguments = "worker", scheduler_address, "--workers=2", f"--tags=language:{language}", option
            stack.enter_context(run_scaler(*arguments, cwd=None if language == THIRD_PARTY else FUNCTIONS_DIRECTORY))
        wait_until(lambda: get_status(scheduler_address).workers >= 2 * len(worker_options))
        yield scheduler_address


@pytest.fixture
def client(address):
    with Client(address) as client:
        yield client


@pytest.fixture
def named_client(client, language):
    return client.options(tags=[f"language:{language}"])
