"""Every client against every worker."""

import os
import shlex
import socket
import struct
import subprocess
import sys

import pytest

from conformance.programs import CPP, FUNCTIONS_DIRECTORY, TYPESCRIPT, WORKER_OPTIONS
from scaler import AuthenticationError, Client, RemoteError
from scaler.transport.address import Address
from scaler.transport.handshake import GREETING, MAGIC, VERSION
from tests.languages.cases import *  # noqa: F403
from tests.support import run_scaler


def test_typescript_client_passes_its_cases(address, language):
    subprocess.run(["node", TYPESCRIPT / "client.js", address, f"language:{language}"], check=True)


def test_one_graph_has_steps_in_every_language(client, worker_options):
    total, languages = client.submit(lambda: 2**53), []
    for language in worker_options:
        named_client = client.options(tags=[f"language:{language}"])
        total = named_client.call("add", total, 1)
        languages.append(named_client.call("language"))
    total, languages = client.submit(lambda *values: values, total, languages).result()
    assert total == 2**53 + len(worker_options)
    assert languages[: len(WORKER_OPTIONS)] == list(WORKER_OPTIONS)


def test_a_wrong_token_is_refused(address, monkeypatch):
    monkeypatch.setenv("SCALER_TOKEN", "not the token of this cluster")
    with pytest.raises(AuthenticationError, match="wrong token"):
        Client(address)


def test_a_worker_with_a_wrong_token_is_refused(address, worker_options, language, monkeypatch):
    monkeypatch.setenv("SCALER_TOKEN", "not the token of this cluster")
    monkeypatch.setenv("PYTHONPATH", str(FUNCTIONS_DIRECTORY), prepend=os.pathsep)
    command = [sys.executable, "-m", "scaler", "worker", address, "--workers=1", worker_options[language]]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert completed.returncode == 1
    assert "wrong token" in completed.stderr


def test_unsupported_version_is_answered_with_the_supported_one(address):
    with socket.create_connection(Address.parse(address), 30) as stream:
        stream.sendall(GREETING.pack(MAGIC, VERSION + 1, 1, bytes(32), bytes(32), bytes(24)))
        assert stream.makefile("rb").read() == MAGIC + struct.pack(">H", VERSION)


def test_the_cpp_example_prices_an_option(client):
    with run_scaler("worker", client.address, "--workers=1", f"--command={shlex.quote(str(CPP / 'pricer'))}"):
        assert client.call("price", 100, 100, 0.2, 1).result() == pytest.approx(7.9656, abs=1e-4)
        zero_price = client.call("price", 1, 1e9, 0.2, 1).result()
        assert (zero_price, type(zero_price)) == (0, float)
        for arguments, expected_error in [
            ((1,), "takes 4 arguments"),
            ((1, "x", 1, 1), "argument 2 has the wrong type"),
        ]:
            with pytest.raises(RemoteError, match=expected_error):
                client.call("price", *arguments).result()


@pytest.mark.parametrize(
    "text",
    [b"caf\xe9", b"\x80", b"\xc0\xaf", b"\xe2\x82(", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xf8\x88\x80\x80\x80"],
    ids=bytes.hex,
)
def test_invalid_utf_8_in_a_cpp_error_is_escaped(client, text):
    text = "ż価🦀 ".encode() + text
    with pytest.raises(RemoteError) as raised:
        client.options(tags="language:c++").call("fail", text).result()
    assert str(raised.value) == "fail: " + text.decode(errors="backslashreplace")
