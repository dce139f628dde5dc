"""The `tcp://HOST:PORT` addresses of schedulers and stores."""

import ipaddress
import socket
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from scaler.errors import ConfigurationError


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `text` as tcp://HOST:PORT, or raise ConfigurationError."""
        message = f"{text!r} is not an address of the form tcp://HOST:PORT, such as tcp://127.0.0.1:2345"
        try:
            url = urlsplit(str(text).strip())
            host, port = url.hostname, url.port
            (host or "").encode("idna")
        except ValueError as error:
            raise ConfigurationError(f"{message} ({error})") from None
        if url.scheme != "tcp" or not host or port is None or url.path.strip("/") or url.query or url.username:
            raise ConfigurationError(message)
        return cls(host, port)

    def __str__(self) -> str:
        return f"tcp://[{self.host}]:{self.port}" if ":" in self.host else f"tcp://{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def listen(self) -> socket.socket:
        """Return a listening socket bound to this address, or raise ConfigurationError."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server(self, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            reason = str(error.strerror).partition(" (while")[0]
            raise ConfigurationError(f"cannot listen on {self}: {reason}") from None

    def with_bound_port(self, listener: socket.socket) -> Self:
        """Return this address with the port that `listener` is bound to, which resolves port 0."""
        return self._replace(port=listener.getsockname()[1])
