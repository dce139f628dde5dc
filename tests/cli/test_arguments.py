"""Argument parsing, tested in this process."""

import sys

import pytest

from scaler import __version__, cli
from scaler.cli import scheduler, worker

BUTLER_COMMANDS = ["butler", "butler check", "butler clean", "butler groups", "butler render"]


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs the CLI with `arguments`, and returns its exit code and output."""

    def run_main(arguments):
        monkeypatch.setattr(sys, "argv", ["scaler", *arguments.split()])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, "".join(capsys.readouterr())

    monkeypatch.setattr(cli, "_configure_logging", lambda: None)  # the log handler would persist after the test
    return run_main


@pytest.mark.parametrize(
    "command", ["", "demo", "scheduler", "worker", "store", "status", "top", "up", *BUTLER_COMMANDS]
)
def test_help_has_an_example_and_fits_a_terminal(run_cli, command):
    exit_code, text = run_cli(f"{command} --help")
    assert exit_code == 0
    assert f"Example: scaler {command}" in text
    assert max(map(len, text.splitlines())) <= 80


def test_version_option_prints_the_version(run_cli):
    assert run_cli("--version") == (0, f"{__version__}\n")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("stor address", "did you mean `store`?"),
        ("--vers", "did you mean `--version`?"),
        ("butler rendr site.toml", "did you mean `render`?"),
        ("butler", "required: FILE"),
        ("worker address --tag a", "did you mean `--tags`?"),
        ("worker --group_id=a address", "did you mean `--group-id`?"),
        ("worker address --tags a --tags b", "--tags: may be specified only once"),
        ("worker address --tags", "--tags: expected one argument"),
        ("worker address --workers 1.5", "--workers: '1.5' is not a positive integer"),
        ("worker address --workers=--", "--workers: '--' is not a positive integer"),
        ("worker address --spot-notice aws", "ec2"),
        ("status address extra", "unexpected argument `extra`"),
        ("demo --options 0", "--options: '0' is not a positive integer"),
    ],
)
def test_usage_error_names_its_cause(run_cli, arguments, expected_message):
    exit_code, text = run_cli(arguments)
    assert exit_code == 2
    assert expected_message in text


@pytest.mark.parametrize(
    "option", ["--workers=99999999", "--lifetime=0", "--lifetime=nan", "--drain-seconds=-1", "--reconnect-seconds=-1"]
)
def test_out_of_range_number_is_rejected(run_cli, option):
    message, _ = run_cli(f"worker address {option}")
    assert f"{option.partition('=')[0]} must be" in message


@pytest.mark.parametrize("value", ["-a", "--", "--help", "-a b=c"])
def test_value_after_an_equals_sign_may_begin_with_a_dash(monkeypatch, value):
    received = {}
    monkeypatch.setattr(worker, "run_worker", received.update)
    worker.main(["address", f"--tags={value}", f"--group-id={value}"])
    assert (received["tags"], received["group_id"]) == (value, value)


def test_storage_option_overrides_the_variable_and_help_omits_its_value(run_cli, monkeypatch):
    received = []
    monkeypatch.setattr(scheduler, "start_scheduler", lambda storage, **_: received.append(storage))
    monkeypatch.setenv("SCALER_STORAGE", "redis://:secret@127.0.0.1")
    scheduler.main(["address"])
    scheduler.main(["address", "--storage", "file:///objects"])
    assert received == ["redis://:secret@127.0.0.1", "file:///objects"]
    assert "secret" not in run_cli("scheduler --help")[1]
