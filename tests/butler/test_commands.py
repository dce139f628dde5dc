"""`scaler butler` and the example Butler, as real processes."""

import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from scaler.transport.credentials import load_token
from tests.butler.support import (
    FAKE_WORKER_CODE,
    FakeScheduler,
    WebhookClient,
    is_listening,
    write_file,
)
from tests.support import get_free_port, wait_until

BUTLER = [sys.executable, "-m", "scaler", "butler"]
POOL = {"name": "plain", "backend": "local", "max_groups": 4, "command": [sys.executable, "-c", FAKE_WORKER_CODE]}


def run_butler_command(*arguments):
    return subprocess.run([*BUTLER, *arguments], capture_output=True, text=True)


@pytest.fixture
def scheduler():
    with closing(FakeScheduler()) as scheduler:
        yield scheduler


@pytest.fixture
def port():
    return get_free_port()


@pytest.fixture
def configuration_file(tmp_path, scheduler, port):
    butler = {"address": f"http://127.0.0.1:{port}"}
    return write_file(tmp_path / "site.toml", POOL, scheduler={"address": scheduler.address}, butler=butler)


@pytest.fixture
def start_server(port):
    def start(*command):
        process = processes.enter_context(subprocess.Popen(command))
        processes.callback(process.kill)
        wait_until(lambda: is_listening(port))
        return process, WebhookClient(f"http://127.0.0.1:{port}")

    with ExitStack() as processes:
        yield start


def test_restarted_butler_adopts_groups_and_clean_removes_them(start_server, configuration_file, scheduler):
    assert run_butler_command("groups", configuration_file).stdout == ""
    process, butler = start_server(*BUTLER, configuration_file)
    first, second = butler.start_group(), butler.start_group()
    wait_until(lambda: len(scheduler.workers) == 2)
    process.kill()
    process.wait()

    process, butler = start_server(*BUTLER, configuration_file)
    assert (butler.get_state(first), butler.get_state(second)) == ("running", "running")
    butler.release_groups(first)
    process.terminate()
    assert process.wait() == 0
    assert (scheduler.find_worker(first).has_exited, scheduler.find_worker(second).has_exited) == (True, False)

    assert run_butler_command("groups", configuration_file).stdout.split() == [second, "running", "plain"]
    assert run_butler_command("clean", configuration_file).returncode == 0
    assert scheduler.find_worker(second).has_exited
    assert list(Path(scheduler.find_worker(second).environment["SCALER_TOKEN_FILE"]).parent.iterdir()) == []


def test_groups_of_renamed_pool_are_still_released(start_server, configuration_file, scheduler):
    process, butler = start_server(*BUTLER, configuration_file)
    first, second = butler.start_group(), butler.start_group()
    wait_until(lambda: len(scheduler.workers) == 2)
    process.terminate()
    process.wait()
    configuration_file.write_text(configuration_file.read_text().replace('"plain"', '"renamed"'))

    process, butler = start_server(*BUTLER, configuration_file)
    assert "-renamed-" in butler.start_group()
    butler.release_groups(first)
    wait_until(lambda: scheduler.find_worker(first).has_exited)
    assert butler.get_state(second) == "running"
    process.terminate()
    process.wait()

    assert run_butler_command("clean", configuration_file).returncode == 0
    assert scheduler.find_worker(second).has_exited
    assert list(Path(scheduler.find_worker(second).environment["SCALER_TOKEN_FILE"]).parent.iterdir()) == []


def test_butler_passes_checks_and_releases_groups_on_sigusr1(start_server, configuration_file, scheduler):
    process, butler = start_server(*BUTLER, configuration_file)
    group_id = butler.start_group()
    worker = wait_until(lambda: scheduler.find_worker(group_id))
    result = run_butler_command("check", butler.url)
    assert result.returncode == 0
    assert {line.split()[0] for line in result.stdout.splitlines()} == {"ok"}
    process.send_signal(signal.SIGUSR1)
    assert process.wait() == 0
    assert worker.has_exited


def test_example_butler_passes_checks(start_server, scheduler, port):
    example = Path(__file__).parents[2] / "examples" / "minimal_butler.py"
    _, butler = start_server(sys.executable, example, scheduler.address, str(port))
    result = run_butler_command("check", butler.url, "--tags=example")
    assert result.returncode == 0
    assert "ok    A request with only the required fields is served\n" in result.stdout


def test_render_prints_the_command_without_the_token(tmp_path):
    pool = {"name": "gpu", "backend": "local", "tags": ["gpu:nvidia"], "workers": 2}
    result = run_butler_command("render", write_file(tmp_path / "site.toml", POOL, pool), "--pool=gpu")
    assert "-m scaler worker tcp://127.0.0.1:2345 --workers=2 --tags=gpu:nvidia --group-id=scaler-" in result.stdout
    assert "plain" not in result.stdout
    assert load_token() not in result.stdout


def test_invalid_file_prints_one_line_and_exits_nonzero(tmp_path):
    configuration_file = write_file(tmp_path / "site.toml", POOL | {"worker": 2})
    result = run_butler_command(configuration_file)
    assert result.returncode == 1
    assert (
        result.stderr == f"scaler: {configuration_file}: pool 'plain': unknown key `worker`: did you mean `workers`?\n"
    )
