"""Executes generated scripts and provider programs."""

import json
import subprocess
import sys

import pytest

from scaler.butler.backend import AnswerLostError, BackendError
from scaler.butler.launch import Launch
from scaler.butler.programs import run_program

SPECIAL_TEXT = 'it\'s "a" b|c $(echo no) `echo no` \\ \r\n#BSUB -q other\n'
REPORT_CODE = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['TEXT'], os.getppid()]))"


def make_launch(setup=(), lifetime_seconds=None):
    command = [sys.executable, "-c", REPORT_CODE, SPECIAL_TEXT]
    return Launch("group", 1, [], {"TEXT": SPECIAL_TEXT}, command, setup, "/bin/sh", lifetime_seconds)


def run_script(script):
    return subprocess.run(["/bin/sh"], input=script.encode(), capture_output=True).stdout.decode().splitlines()


def test_quoted_text_is_preserved_and_never_parsed_as_directive():
    script = make_launch().script(directives=["#BSUB -q short"])
    assert [line for line in script.split("\n") if line.startswith("#")] == ["#!/bin/sh", "#BSUB -q short"]
    assert "\r\n" not in script
    assert json.loads(run_script(script)[0])[:2] == [[SPECIAL_TEXT], SPECIAL_TEXT]


def test_script_execs_worker():
    shell_parent, report = run_script(make_launch(["echo $PPID"]).script())
    assert json.loads(report)[2] == int(shell_parent)


@pytest.mark.parametrize(("setup", "lines"), [([], 2), (["false"], 1)])
def test_on_exit_runs_after_success_and_failure(setup, lines):
    output = run_script(make_launch(setup).script(on_exit="echo 'power off'"))
    assert (len(output), output[-1]) == (lines, "power off")


@pytest.mark.parametrize(("setup_seconds", "lifetime"), [(40, 60), (500, 1)])
def test_setup_time_is_subtracted_from_lifetime(setup_seconds, lifetime):
    script = make_launch([f"now={setup_seconds}"], lifetime_seconds=100).script()
    (report,) = run_script("now=0; date() { echo $now; }\n" + script)
    assert json.loads(report)[0][-1] == f"--lifetime={lifetime}"


def test_provider_program_does_not_inherit_token(monkeypatch):
    monkeypatch.setenv("SCALER_TOKEN", "secret")
    assert run_program(["sh"], stdin="echo ${SCALER_TOKEN-none}").stdout == "none\n"


def test_failing_program_raises_backend_error_with_its_output():
    with pytest.raises(BackendError, match="sh exited with status 3: no such partition"):
        run_program(["sh", "-c", "echo no such partition >&2; exit 3"])
    with pytest.raises(BackendError, match="cannot run absent-program: No such file"):
        run_program(["absent-program"])


def test_program_timeout_raises_answer_lost_error():
    with pytest.raises(AnswerLostError):
        run_program(["sleep", "60"], timeout_seconds=0.05)
