import os
import sys
from pathlib import Path

import msgspec
import pytest

from scaler.butler.backends.local import LocalBackend
from scaler.butler.configuration import load_all_provisioners, load_configuration
from scaler.butler.pool import VirtualMachinePool
from scaler.butler.scope import Scope, make_label
from scaler.butler.toml_decoding import decode_table
from scaler.errors import ConfigurationError
from tests.butler.support import write_file

EXAMPLES = Path(__file__).parents[2] / "examples"
LOCAL = {"name": "gpu", "backend": "local"}
CLOUD = {"name": "remote", "backend": "plugin", "max_groups": 1, "region": "north"}
REMOTE_SCHEDULER = {"address": "tcp://0.0.0.0:2345", "advertise": "tcp://head.invalid:2345"}


class PluginPool(VirtualMachinePool, kw_only=True):
    region: str


class PluginBackend(LocalBackend):
    settings = PluginPool
    costs_money = True
    reaches_loopback = shares_files = False
    spot_notice = "ec2"


@pytest.fixture
def load_pools(tmp_path, monkeypatch):
    """Install a third-party package with two back ends, and return a function that loads a configuration."""
    metadata = tmp_path / "plugin-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        f"[scaler.butler.backends]\nplugin = {__name__}:PluginBackend\nbroken = absent_sdk:Backend\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return lambda *pools, **tables: load_configuration(write_file(tmp_path / "site.toml", *pools, **tables))


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("local*.toml")), ids=lambda path: path.name)
def test_local_examples_load(path):
    assert {provisioner.pool.backend for provisioner in load_configuration(path).provisioners} == {"local"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_grups": 1}, "unknown key `max_grups`: did you mean `max_groups`?"),
        ({"backend": None, "backnd": "local"}, "did you mean `backend`?"),
        ({"backend": None}, "the key `backend` is missing"),
        ({"backend": "lokal"}, "unknown backend `lokal`: did you mean `local`?"),
        ({"backend": "broken"}, "cannot be loaded (No module named 'absent_sdk')"),
        ({"backend": 3}, "`backend`: expected `str`, got `int`"),
        ({"workers": "2"}, "`workers`: expected `int`, got `str`"),
        ({"workers": 0}, "`workers`: expected `int` >= 1"),
        ({"workers": True}, "`workers`: expected `int`, got `bool`"),
        ({"tags": "gpu"}, "`tags`: expected `array`, got `str`"),
        ({"tags": ["a,b"]}, "a comma"),
        ({"tags": ["a\0"]}, "`tags` contains a NUL"),
        ({"memory": "128"}, "`memory` must be a size with a unit"),
        ({"min_groups": 3, "max_groups": 2}, "at most `max_groups`, 2"),
        ({"credential": "tiket"}, "did you mean `ticket`?"),
        ({"drain_seconds": 5}, "needs a `time_limit_seconds`"),
        ({"environment": {"A B": "c"}}, "not a valid variable name"),
        ({"environment": {"SCALER_TOKEN": "c"}}, "may not set SCALER_TOKEN"),
        ({"runtimes": ["price"]}, "function:NAME"),
        ({"region": "north"}, "unknown key `region`"),
        ({"backend": "plugin", "regin": "north"}, "did you mean `region`?"),
        ({"backend": "plugin", "region": "north"}, "must set `max_groups`"),
    ],
)
def test_invalid_pool_error_names_file_pool_and_cause(load_pools, changes, message):
    with pytest.raises(ConfigurationError, match=r"site\.toml: pool 'gpu': ") as error:
        load_pools(LOCAL | changes)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"scheduler": {"responsivness": 1}}, "in `scheduler`: unknown key `responsivness`: did you mean `respons"),
        ({"scheduler": {"responsiveness": 1.5}}, "`scheduler.responsiveness`: expected `float` <= 1"),
        ({"scheduler": {"address": "localhost"}}, "tcp://HOST:PORT"),
        ({"scheduler": {"address": "tcp://127.0.0.1:0"}}, "needs a fixed port"),
        ({"scheduler": {"address": None}}, "the key `address` is missing"),
        ({"butler": {"address": "https://localhost:1"}}, "http://HOST:PORT"),
    ],
)
def test_invalid_table_error_names_cause(load_pools, tables, message):
    with pytest.raises(ConfigurationError, match=r"site\.toml: ") as error:
        load_pools(LOCAL, **tables)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"[scheduler", "end of document"),
        ("[scheduler]\naddress = \u201ca\u201d".encode(), r"(at line 2, column 11): 'address = \u201ca\u201d'"),
        (b"[[pools]]", "did you mean `pool`?"),
        (b'[scheduler]\naddress = "tcp://a:1"', "no [[pool]]"),
        (b'[scheduler]\naddress = "tcp://a:1"\n[pool]\nname = "a"', "`pool`: expected `array`, got `table`"),
        ("[scheduler]".encode("utf-16"), "UTF-8"),
    ],
)
def test_unreadable_file_error_names_cause(tmp_path, content, message):
    if content:
        (tmp_path / "site.toml").write_bytes(content)
    with pytest.raises(ConfigurationError, match=r"site\.toml") as error:
        load_configuration(tmp_path / "site.toml")
    assert message in str(error.value)


def test_two_pools_cannot_share_a_name(load_pools):
    with pytest.raises(ConfigurationError, match="same `name`"):
        load_pools(LOCAL, LOCAL)


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:1", "tcp://localhost:1", "tcp://0.0.0.0:1", "tcp://[::]:1"])
def test_remote_pool_with_loopback_scheduler_is_rejected(load_pools, address):
    with pytest.raises(ConfigurationError, match=r"could not reach the scheduler.*`advertise`"):
        load_pools(CLOUD, scheduler={"address": address})


def test_scheduler_address_overrides_advertise(load_pools):
    tunnelled = CLOUD | {"name": "tunnelled", "scheduler_address": "tcp://127.0.0.1:9"}
    addresses = [
        str(provisioner.scheduler_address)
        for provisioner in load_pools(CLOUD, tunnelled, scheduler=REMOTE_SCHEDULER).provisioners
    ]
    assert addresses == ["tcp://head.invalid:2345", "tcp://127.0.0.1:9"]


def test_remote_spot_group_gets_ticket_and_spot_notice_option(load_pools):
    local, remote = load_pools(LOCAL, CLOUD | {"spot": True}, scheduler=REMOTE_SCHEDULER).provisioners
    assert local.build_launch("g", 1, [], "token").command()[0] == sys.executable
    launch = remote.build_launch("g", 1, [], "token")
    assert launch.command()[:5] == ["python3", "-m", "scaler", "worker", "tcp://head.invalid:2345"]
    assert "--spot-notice=ec2" in launch.command()
    assert list(launch.environment) == ["SCALER_TICKET"]


def save_settings(provisioner):
    provisioner.scope.create_directory()
    provisioner.settings_file.write_bytes(msgspec.json.encode(provisioner.pool))


def get_pool_limits(configuration):
    return [(provisioner.pool.name, provisioner.max_groups) for provisioner in load_all_provisioners(configuration)]


def test_removed_pool_is_loaded_only_by_its_file_and_until_it_is_empty(load_pools, tmp_path):
    (original,) = load_pools(LOCAL | {"min_groups": 1}).provisioners
    save_settings(original)
    renamed_pool = LOCAL | {"name": "renamed", "max_groups": 2}
    assert get_pool_limits(load_configuration(write_file(tmp_path / "other.toml", renamed_pool))) == [("renamed", 2)]
    configuration = load_pools(renamed_pool)
    assert get_pool_limits(configuration) == [("renamed", 2), ("gpu", 0)]

    os.utime(original.settings_file, (0, 0))
    assert load_all_provisioners(configuration)[1].list_groups() == []
    assert get_pool_limits(configuration) == [("renamed", 2)]


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.name)
def test_saved_settings_of_example_pools_decode_unchanged(path):
    for provisioner in load_configuration(path).provisioners:
        table = msgspec.json.decode(msgspec.json.encode(provisioner.pool))
        assert decode_table(table, provisioner.backend.settings) == provisioner.pool


def test_cluster_label_is_persistent_and_unique_per_address(load_pools):
    first, second, reloaded = (
        load_pools(LOCAL, scheduler={"address": f"tcp://a:{port}"}).provisioners[0] for port in (1, 2, 1)
    )
    assert first.scope == reloaded.scope != second.scope


def test_group_ids_are_valid_and_unique_for_any_pool_name():
    names = ["gpu", "GPU", "gpu-a", "gpu_a", "gpua", "größe", "é", "x" * 99, "x" * 100]
    scopes = [Scope(make_label(name), make_label(name), Path()) for name in names]
    for scope in scopes:
        group_id = scope.make_group_id("seed")
        assert len(group_id) <= 53
        assert all(part.isalnum() and part.isascii() and part == part.lower() for part in group_id.split("-"))
        assert [other for other in scopes if other.owns_group(group_id)] == [scope]


def test_label_is_independent_of_unicode_normalization():
    assert make_label("caf\u00e9") == make_label("cafe\u0301")
