"""The dashboard's listening socket, credential and allowed host names."""

import ipaddress
import os
import socket
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from scaler.errors import ConfigurationError
from scaler.transport.address import Address
from scaler.transport.credentials import derive_secret

_WILDCARD_HOSTS = ("0.0.0.0", "::")


def derive_dashboard_credential(token: str) -> str:
    """Derive from `token` the bearer credential for the dashboard and metrics. It grants no access to the cluster."""
    return derive_secret(token, "dashboard").hex()[:32]


class DashboardEndpoint(NamedTuple):
    """The dashboard's bound address and listening socket."""

    address: Address
    listener: socket.socket

    @classmethod
    def listen(cls, text: str) -> Self:
        """Listen on the address `text`: HOST:PORT, or a PORT on loopback."""
        authority = text.strip().removeprefix("http://")
        if (port := authority.removeprefix(":")).isdecimal():
            authority = f"127.0.0.1:{port}"
        try:
            requested_address = Address.parse(f"tcp://{authority}")
        except ConfigurationError:
            message = f"the dashboard address must be HOST:PORT or PORT, such as 127.0.0.1:8787, not {text!r}"
            raise ConfigurationError(message) from None
        listener = requested_address.listen()
        return cls(requested_address.with_bound_port(listener), listener)

    def get_url(self, token: str) -> str:
        """Return the dashboard's URL. The credential for `token` is in the fragment, which browsers never transmit."""
        address = self.address
        if address.host in _WILDCARD_HOSTS:
            address = address._replace(host=os.uname().nodename)
        return f"http://{str(address).removeprefix('tcp://')}/#{derive_dashboard_credential(token)}"

    def get_allowed_hosts(self) -> set[str]:
        """Return the host names that a request's Host header may contain."""
        machine_names = () if self.address.is_loopback else (os.uname().nodename, socket.getfqdn())
        return {name.lower() for name in ("localhost", self.address.host, *machine_names)}


def is_allowed_host(host_header: str, allowed_hosts: Collection[str]) -> bool:
    """Return whether `host_header` names an IP address or one of `allowed_hosts`, which prevents DNS rebinding.

    The port is ignored, because a tunnel may change it.
    """
    with suppress(ValueError):
        host = urlsplit(f"//{host_header}").hostname or ""
        return host in allowed_hosts or ipaddress.ip_address(host) is not None
    return False
