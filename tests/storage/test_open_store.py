"""The errors of `open_store`: they name the cause, and never reveal a password."""

import sys
import traceback
from urllib.parse import quote

import pytest

from scaler.errors import ConfigurationError, StorageError
from scaler.storage import open_store
from scaler.storage.adapters.url import redact_password
from tests.servers.stores import Minio, Redis
from tests.storage.helpers import add_url_options, run_script

PASSWORD = "hunter2"
CLOSED_ENDPOINT = "endpoint=http://127.0.0.1:1"


def get_open_error(url, error_type):
    """Return the message of the `error_type` that opening `url` raises. Its traceback must not contain PASSWORD."""
    with pytest.raises(error_type) as error_info:
        open_store(url)
    assert PASSWORD not in "".join(traceback.format_exception(error_info.value))
    return str(error_info.value)


@pytest.mark.parametrize(
    ("url", "expected_text"),
    [
        ("", "redis://"),
        ("/a/directory", "file://"),
        (f"http://user:{PASSWORD}@127.0.0.1", "s3://"),
        (f"user:{PASSWORD}@127.0.0.1", "redis://"),
        ("file://relative/directory", "three slashes"),
        ("file://", "three slashes"),
        ("file:///directory?option=1", "no options"),
        ("redis://", "host is missing"),
        ("redis://127.0.0.1:99999", "port"),
        ("redis://[::1", "host"),
        ("redis://127.0.0.1:1/first", "database must be a number"),
        ("redis://127.0.0.1:1?prefix=", "prefix must have"),
        ("redis://127.0.0.1:1?timeout_seconds=nan", "timeout_seconds must be a number"),
        ("redis://127.0.0.1:1?retry_seconds=soon", "retry_seconds must be a number"),
        ("redis://127.0.0.1:1?ssl_ca_certs=file", "options can be"),
        (f"redis://127.0.0.1:1?password={PASSWORD}", "options can be"),
        (f"redis://{PASSWORD}@127.0.0.1:1", "after a colon"),
        (f"redis://:{PASSWORD}/x@127.0.0.1:1", "percent-encode"),
        (f"redis://:1?{PASSWORD}@127.0.0.1:1", "percent-encode"),
        (f"redis://:1#{PASSWORD}@127.0.0.1:1", "percent-encode"),
        (f"redis://:{PASSWORD}?token=x@127.0.0.1:1", "percent-encode"),
        (f"memcached://user:{PASSWORD}@127.0.0.1:1", "no user or password"),
        ("memcached://127.0.0.1:1/path", "prefix=NAME"),
        (f"s3://id:{PASSWORD}@/prefix?{CLOSED_ENDPOINT}", "bucket name"),
        (f"s3://id:{PASSWORD}@127.0.0.1:1/bucket?{CLOSED_ENDPOINT}", "endpoint="),
        (f"s3://id:{PASSWORD}@bucket?endpoint=127.0.0.1:1", "endpoint must have the form"),
        (f"s3://id:{PASSWORD}@bucket?{CLOSED_ENDPOINT}&region=a b", "region must be"),
        (f"s3://:{PASSWORD}@bucket?{CLOSED_ENDPOINT}", "access key id"),
        (f"s3://id:{PASSWORD}@bucket/a/../b?{CLOSED_ENDPOINT}", "prefix"),
        (f"tcp://user:{PASSWORD}@127.0.0.1:1", "tcp://HOST:PORT"),
    ],
)
def test_invalid_url_error_names_the_cause(url, expected_text):
    assert expected_text in get_open_error(url, ConfigurationError)


@pytest.mark.parametrize(
    ("url", "expected_url"),
    [
        ("redis://user:p@ss/w:rd@host:1/2", "redis://user:***@host:1/2"),
        ("rediss://:password@host", "rediss://:***@host"),
        ("redis://password@host", "redis://***@host"),
        ("redis://host?password=secret&prefix=a", "redis://host?password=***&prefix=a"),
        ("redis://host?password=se@cret", "redis://***"),
        ("s3://bucket/prefix?endpoint=http://host:1", "s3://bucket/prefix?endpoint=http://host:1"),
        ("file:///home/a:b@c", "file:///home/a:b@c"),
    ],
)
def test_redact_password(url, expected_url):
    assert redact_password(url) == expected_url


@pytest.mark.parametrize(("extra", "package"), [("redis", "redis"), ("memcached", "pymemcache"), ("s3", "obstore")])
def test_missing_extra_is_named(extra, package, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"scaler.storage.adapters.{extra}", raising=False)
    assert f"pip install 'scaler-engine[{extra}]'" in get_open_error(f"{extra}://127.0.0.1:1", ConfigurationError)


def test_client_libraries_are_imported_lazily():
    script = "from scaler.storage.envelope import Envelope; Envelope('auto', 'token'); print(*sys.modules)"
    with run_script(script) as process:
        modules = set(process.stdout.read().split())
    assert "scaler.storage.envelope" in modules
    assert not modules & {"redis", "pymemcache", "obstore", "cryptography", "compression.zstd"}


def test_redis_password(tmp_path):
    password = f"{PASSWORD}/@#?%"
    with Redis(tmp_path, "--requirepass", password) as server:
        for credentials in ["", f":{PASSWORD}@", f"nobody:{PASSWORD}@"]:
            url = server.url.replace("://", f"://{credentials}")
            assert "USER:PASSWORD@HOST" in get_open_error(url, ConfigurationError)
        with open_store(server.url.replace("://", f"://:{quote(password, safe='')}@")) as store:
            assert store.list() == []
            assert PASSWORD not in repr(store) + repr(vars(store))


def test_documented_redis_permissions_are_sufficient(tmp_path):
    commands = "+exists +mget +getrange +set +mset +persist +unlink +scan +multi +exec +select"
    with Redis(tmp_path, *f"--user limited on >{PASSWORD} ~scaler:* {commands}".split()) as server:
        url = server.url.replace("://", f"://limited:{PASSWORD}@") + "/1"
        assert "keys other:*" in get_open_error(add_url_options(url, prefix="other"), ConfigurationError)
        with open_store(url) as store:
            store.put("key", bytes(3 << 20))
            assert (store.list(), len(store.get("key"))) == (["key"], 3 << 20)
            store.delete("key")


def test_redis_with_an_untrusted_certificate_is_rejected(get_shared_server):
    url = get_shared_server("rediss").url.partition("?")[0]
    assert "certificate verify failed" in get_open_error(add_url_options(url, retry_seconds=0.1), StorageError)


@pytest.mark.parametrize(("scheme", "server_type"), [("redis", "memcached"), ("memcached", "redis")])
def test_server_with_a_different_protocol_is_rejected(scheme, server_type, get_shared_server):
    url = f"{scheme}://127.0.0.1:{get_shared_server(server_type).port}?timeout_seconds=0.5&retry_seconds=0.1"
    assert "runs there" in get_open_error(url, StorageError)


def test_s3_wrong_secret_and_missing_bucket(get_shared_server):
    url = get_shared_server("s3").url
    assert "AWS_SECRET_ACCESS_KEY" in get_open_error(url.replace(Minio.SECRET, PASSWORD), StorageError)
    assert "bucket does not exist" in get_open_error(url.replace(f"@{Minio.BUCKET}", "@absent"), StorageError)


def test_s3_reads_its_settings_from_the_environment(get_shared_server, monkeypatch, prefix):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", Minio.KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", Minio.SECRET)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", get_shared_server("s3").endpoint)
    with open_store(f"s3://{Minio.BUCKET}/{prefix}") as store:
        store.put("key", b"value")
        assert store.get("key") == b"value"


@pytest.mark.parametrize("endpoint", ["127.0.0.1:1", "http://127.0.0.1 :1"])
def test_s3_malformed_endpoint_in_the_environment(endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
    assert "endpoint must have the form" in get_open_error(f"s3://id:{PASSWORD}@bucket", ConfigurationError)


def test_directory_that_cannot_be_created(tmp_path):
    (tmp_path / "file").touch()
    assert "directory that you can write to" in get_open_error((tmp_path / "file" / "directory").as_uri(), StorageError)
