"""The token and the cluster id when the user's configuration directory is not writable."""

import os
import tempfile

import pytest

from scaler import ConfigurationError
from scaler.transport import credentials
from scaler.transport.credentials import get_configuration_directory, load_cluster_id, load_token


@pytest.fixture(params=["unwritable", "undefined"])
def fallback_directory(request, monkeypatch, tmp_path):
    def raise_no_home(_):
        raise RuntimeError("could not determine the home directory")

    monkeypatch.delenv("SCALER_TOKEN")
    monkeypatch.setenv("XDG_CONFIG_HOME", os.devnull)  # not even root can create a directory there
    if request.param == "undefined":
        monkeypatch.setattr(credentials, "user_config_path", raise_no_home)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"scaler-configuration-{os.getuid()}"


def test_token_and_cluster_id_persist_in_an_owner_only_fallback_directory(fallback_directory):
    with pytest.raises(ConfigurationError, match="no token"):
        load_token(create=False)
    assert load_token() == load_token(create=False) == (fallback_directory / "token").read_text().strip()
    assert (
        load_cluster_id("tcp://127.0.0.1:1")
        == load_cluster_id("tcp://127.0.0.1:1")
        != load_cluster_id("tcp://127.0.0.1:2")
    )
    assert get_configuration_directory() == fallback_directory
    assert fallback_directory.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("create", [True, False])
def test_fallback_directory_that_other_users_can_access_is_rejected(fallback_directory, create):
    load_token()
    fallback_directory.chmod(0o777)
    with pytest.raises(ConfigurationError, match="other users have access"):
        load_token(create=create)


def test_fallback_directory_that_is_a_symbolic_link_is_rejected(fallback_directory, tmp_path):
    fallback_directory.symlink_to(tmp_path)
    with pytest.raises(ConfigurationError, match="other users have access"):
        load_token()


def test_existing_token_in_a_read_only_configuration_directory_is_used(monkeypatch, tmp_path):
    monkeypatch.delenv("SCALER_TOKEN")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    token = load_token()
    (tmp_path / "scaler").chmod(0o500)
    assert load_token() == token


def test_fallback_token_is_ignored_once_the_configuration_directory_is_writable(fallback_directory, monkeypatch):
    load_token()
    monkeypatch.setattr(credentials, "user_config_path", lambda name: fallback_directory.parent / "home" / name)
    with pytest.raises(ConfigurationError, match="no token"):
        load_token(create=False)
