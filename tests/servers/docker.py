"""A real Docker daemon with its own data root and socket, and the same interface as `Podman`."""

import socket

from tests.servers.podman import Engine
from tests.servers.programs import find_program
from tests.servers.stores import Server


class DaemonError(RuntimeError):
    """The Docker daemon cannot run on this host."""


class _Daemon(Server):
    def build_command(self):
        (self.directory / "daemon.json").write_text("{}")
        paths = {"config-file": "daemon.json", "data-root": "data", "exec-root": "exec", "pidfile": "pid"}
        return [
            find_program("dockerd"),
            *(f"--{option}={self.directory / name}" for option, name in paths.items()),
            f"--host={self.url}",
            *("--iptables=false", "--bridge=none", "--ip-forward=false", "--ip-masq=false"),  # do not alter the network
        ]

    def get_proxy_url(self, port):
        return f"unix://{self.directory}/socket"

    def check_ready(self):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.directory / "socket"))
            connection.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
            if not connection.recv(1):  # the daemon listens before it is ready
                raise ConnectionError


class Docker(Engine):
    program = "docker"
    _daemon = None

    def set_up(self):
        find_program("dockerd")
        daemon = _Daemon(self.directory)
        try:
            daemon.start()
        except RuntimeError as error:
            raise DaemonError(str(error)) from None
        self._daemon = daemon
        return {"DOCKER_HOST": daemon.url, "DOCKER_CONTEXT": "", "DOCKER_CONFIG": str(self.directory / "client")}

    def tear_down(self):
        if self._daemon:
            self._daemon.process.terminate()  # SIGKILL would leave its containerd running
            self._daemon.process.wait()
        super().tear_down()
