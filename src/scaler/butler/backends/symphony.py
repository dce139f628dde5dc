"""Worker groups as tasks of an IBM Spectrum Symphony application, which runs `scaler.butler.symphony.service`."""

import json
import sys
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

from msgspec import field

from scaler.butler.backend import AnswerLostError, Backend, BackendError, Sighting
from scaler.butler.launch import Launch
from scaler.butler.pool import Pool, Text
from scaler.butler.programs import make_program_error, run_program

_DRIVER_PATH = str(files("scaler.butler.symphony") / "driver.py")


class SymphonyPool(Pool, kw_only=True):
    user: Text
    password_file: Text | None = None
    application: Text = "Scaler"
    session_type: Text = "ScalerGroup"
    # Each is passed to `SessionCreationAttributes.set_NAME`.
    session_attributes: dict[str, str | int | bool] = field(default_factory=dict)
    api_python: Text = sys.executable


class SymphonyBackend(Backend[SymphonyPool]):
    """Calls `soamapi` in a subprocess, which can use another Python version and can be killed if a call hangs."""

    settings = SymphonyPool
    listing_lag_seconds = 0
    startup_deadline_seconds = 3600

    def start_group(self, launch: Launch) -> str:
        return str(
            self._run_driver(
                "start_session",
                path=str(self._get_record_path(launch.group_id)),
                **self._build_session_arguments(launch),
            )
        )

    def list_groups(self) -> Iterator[Sighting]:
        paths = [str(path) for path in self.scope.list_group_files(".session")]
        for path, record in self._run_driver("refresh_records", paths=paths).items():
            session_id = record["session_id"]
            yield Sighting(Path(path).stem, session_id, record["state"], f"session {session_id} {record['reason']}")

    def stop_group(self, group_id: str, handle: str) -> None:
        self._run_driver("stop_session", path=str(self._get_record_path(group_id)))

    def read_log(self, group_id: str, handle: str) -> str:
        return str(json.loads(self._get_record_path(group_id).read_text())["log"])

    def render(self, launch: Launch) -> str:
        return json.dumps(self._connection_settings | self._build_session_arguments(launch), indent=2)

    @property
    def _connection_settings(self) -> dict[str, object]:
        return {"application": self.pool.application, "session_type": self.pool.session_type, "user": self.pool.user}

    def _build_session_arguments(self, launch: Launch) -> dict[str, object]:
        task = {"command": launch.command(), "environment": dict(launch.environment)}
        return {"name": launch.group_id, "attributes": self.pool.session_attributes, "task": task}

    def _get_record_path(self, group_id: str) -> Path:
        return self.scope.directory / f"{group_id}.session"

    def _run_driver(self, action: str, **arguments: object) -> Any:
        """Run the driver's method `action` with `arguments`, and return its decoded result."""
        request = self._connection_settings | {
            "password": self._read_password(),
            "action": action,
            "arguments": arguments,
        }
        result = run_program([self.pool.api_python, _DRIVER_PATH], stdin=json.dumps(request), check=False)
        if result.returncode < 0:
            raise AnswerLostError(str(make_program_error(result)))
        if result.returncode:
            raise BackendError(f"Symphony: {result.stderr.strip()}")
        return json.loads(result.stdout.splitlines()[-1])  # soamapi may log to stdout before the result

    def _read_password(self) -> str:
        if self.pool.password_file is None:
            return ""
        try:
            return Path(self.pool.password_file).expanduser().read_text(encoding="utf-8").rstrip("\n")
        except OSError as error:
            raise BackendError(f"cannot read the `password_file` {self.pool.password_file}: {error.strerror}") from None


BACKEND = SymphonyBackend
