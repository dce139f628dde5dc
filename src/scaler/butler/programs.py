"""Runs a provider's command-line programs, such as `sbatch` or `docker`."""

import os
import subprocess
from collections.abc import Mapping, Sequence

from scaler.butler.backend import AnswerLostError, BackendError
from scaler.transport.credentials import TOKEN_VARIABLE


def get_environment_without_token() -> dict[str, str]:
    """Return `os.environ` without the token. Batch systems copy the environment into jobs, and some list it."""
    return {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}


def run_program(
    arguments: Sequence[str],
    *,
    stdin: str = "",
    environment: Mapping[str, str] | None = None,
    check: bool = True,
    timeout_seconds: float = 60,
) -> subprocess.CompletedProcess[str]:
    """Run `arguments` without a shell, with `stdin` as its input.

    `environment` defaults to the Butler's, minus the token. Raise `AnswerLostError` after `timeout_seconds`. If `check`
    is true, raise `BackendError` on a non-zero exit status.
    """
    try:
        result = subprocess.run(
            arguments,
            input=stdin,
            env=get_environment_without_token() if environment is None else environment,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout_seconds,
        )
    except subprocess.TimeoutExpired:
        raise AnswerLostError(f"{arguments[0]} timed out after {timeout_seconds:g} s") from None
    except OSError as error:
        raise BackendError(f"cannot run {arguments[0]}: {error.strerror}") from None
    if check and result.returncode:
        raise make_program_error(result)
    return result


def make_program_error(result: subprocess.CompletedProcess[str]) -> BackendError:
    """Return a `BackendError` with the exit status and the error output of `result`."""
    output = result.stderr.strip() or result.stdout.strip()
    return BackendError(f"{result.args[0]} exited with status {result.returncode}: {output}")
