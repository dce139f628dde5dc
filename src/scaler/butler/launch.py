"""Builds the command or script that runs one worker group. Everything except `setup` lines is shell-quoted."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from scaler.transport.credentials import TOKEN_VARIABLE


def quote(text: str) -> str:
    """Quote `text` as one shell word."""
    # Batch systems parse scripts by line, so `text` must not start a line (like a directive) or end one with CR LF.
    return shlex.quote(text).replace("\n", "\n''").replace("\r", "\r''")


@dataclass(frozen=True)
class Launch:
    """The specification of one worker group, passed to `Backend.start_group`."""

    group_id: str  # use as the name of the job, container or VM
    workers: int  # less than `Pool.workers` if each worker needs more memory or a GPU
    tags: Sequence[str]
    environment: Mapping[str, str]  # `Pool.environment`, plus a ticket or the token file's path; never the token
    worker_command: Sequence[str]
    setup: Sequence[str]
    shell: str
    lifetime_seconds: int | None

    def command(self) -> list[str]:
        """Return the argument list for providers that take a command. Run it with `environment` set."""
        if self.setup:
            return [self.shell, "-c", "\n".join(self._build_script_lines("exec "))]
        lifetime = [f"--lifetime={self.lifetime_seconds}"] if self.lifetime_seconds else []
        return [*self.worker_command, *lifetime]

    def script(self, *, directives: Iterable[str] = (), on_exit: str | None = None) -> str:
        """Return a complete shell script, which exports `environment`.

        `directives` are header lines for a batch system. `on_exit` is shell code, such as `poweroff`, that runs on any
        exit from setup or the worker. Without `on_exit`, the script execs the worker, which then receives the job's
        signals.
        """
        lines = [f"#!{self.shell}", *directives]
        if on_exit:
            lines.append(f"trap {quote(on_exit)} EXIT")
        lines.append(f"unset {TOKEN_VARIABLE}")  # a login profile may export another cluster's token
        lines += [f"export {name}={quote(value)}" for name, value in self.environment.items()]
        return "\n".join([*lines, *self._build_script_lines("" if on_exit else "exec "), ""])

    def _build_script_lines(self, prefix: str) -> list[str]:
        """Return the `setup` lines, followed by the worker command preceded by `prefix`."""
        worker_line = prefix + " ".join(map(quote, self.worker_command))
        if not self.lifetime_seconds:
            return ["set -e", *self.setup, worker_line]
        if not self.setup:
            return [f"{worker_line} --lifetime={self.lifetime_seconds}"]
        # Setup time counts toward the provider's time limit.
        return [
            "set -e",
            f"scaler_deadline=$(($(date +%s) + {self.lifetime_seconds}))",
            *self.setup,
            "scaler_lifetime=$((scaler_deadline - $(date +%s)))",
            f"{worker_line} --lifetime=$((scaler_lifetime > 1 ? scaler_lifetime : 1))",
        ]
