"""Real store servers on free loopback ports. Each is a context manager, with a `url` for `open_store`.

with STORE_SERVERS["redis"](tmp_path) as server:
    open_store(server.url)
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from tests.servers.programs import find_program
from tests.support import get_free_port

STARTUP_TIMEOUT_SECONDS = 60


class FileServer:
    """A `file://` store under `parent_directory`, with the same interface as `Server`."""

    def __init__(self, parent_directory):
        self.directory = Path(parent_directory, "objects")
        self.url = self.directory.as_uri()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        shutil.rmtree(self.directory, ignore_errors=True)


class Server:
    """A server process with files under `parent_directory`. `arguments` are appended to its command line."""

    def __init__(self, parent_directory, *arguments, host="127.0.0.1"):
        self.host = host
        self.port = get_free_port()
        self.directory = Path(parent_directory, f"{type(self).__name__.lower()}-{self.port}")
        self.directory.mkdir(parents=True)
        self._arguments = arguments

    def build_command(self):
        raise NotImplementedError

    def get_proxy_url(self, port):
        """Return the URL of this server behind a proxy on `port`."""
        raise NotImplementedError

    @property
    def url(self):
        return self.get_proxy_url(self.port)

    def get_environment(self):
        return {}

    def check_ready(self):
        """Raise OSError until the server is ready."""
        socket.create_connection((self.host, self.port), timeout=1).close()

    def start(self):
        log_path = self.directory / "log"
        with log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                [str(part) for part in (*self.build_command(), *self._arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                cwd=self.directory,
                env=os.environ | self.get_environment(),
            )
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                return self.check_ready()
            except OSError:
                time.sleep(0.01)
        self.kill()
        raise RuntimeError(f"{type(self).__name__} did not start:\n{log_path.read_text()}")

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def suspend(self):
        """Stop the process with SIGSTOP during the block: connections stay open, but get no response."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)


class Builtin(Server):
    """`scaler store`, which needs $SCALER_TOKEN."""

    def build_command(self):
        return [sys.executable, "-m", "scaler", "store", self.url]

    def get_proxy_url(self, port):
        return f"tcp://127.0.0.1:{port}"

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)  # Other signals can leave its store directory in place.
        self.process.wait()
        super().__exit__()


class Redis(Server):
    def build_command(self):
        address_options = ["--bind", self.host, "--port", self.port]
        return [find_program("redis-server"), *address_options, "--save", "", "--protected-mode", "no"]

    def get_proxy_url(self, port):
        return f"redis://{self.host}:{port}"


class RedisWithTls(Redis):
    def __init__(self, parent_directory, *arguments):
        super().__init__(parent_directory, *arguments)
        self.certificate = self.directory / "certificate.pem"
        openssl_arguments = (
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=redis "
            "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
        )
        subprocess.run(
            [find_program("openssl"), *openssl_arguments.split()], cwd=self.directory, check=True, capture_output=True
        )

    def build_command(self):
        tls_options = f"--port 0 --tls-port {self.port} --tls-cert-file certificate.pem --tls-key-file key.pem"
        return [*super().build_command(), *tls_options.split(), "--tls-auth-clients", "no"]

    def get_proxy_url(self, port):
        return f"rediss://127.0.0.1:{port}?ssl_ca_certs={self.certificate}"


class Memcached(Server):
    def build_command(self):
        return [find_program("memcached"), "-u", "root", "-l", self.host, "-p", self.port, "-U", 0, "-m", 4096]

    def get_proxy_url(self, port):
        return f"memcached://{self.host}:{port}"


class Minio(Server):
    """Its URL contains the credentials, so that no client requests them from a metadata endpoint."""

    KEY_ID = "testing"
    SECRET = "minio-secret"
    BUCKET = "objects"

    def __init__(self, parent_directory, *arguments, **options):
        super().__init__(parent_directory, *arguments, **options)
        self.endpoint = f"http://{self.host}:{self.port}"
        (self.directory / "data" / self.BUCKET).mkdir(parents=True)  # MinIO treats each directory there as a bucket.

    def build_command(self):
        address = f"{self.host}:{self.port}"
        return [find_program("minio"), "server", "--address", address, "--certs-dir", "certs", "--quiet", "data"]

    def get_environment(self):
        disabled_features = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        return {"MINIO_ROOT_USER": self.KEY_ID, "MINIO_ROOT_PASSWORD": self.SECRET, **disabled_features}

    def check_ready(self):
        direct_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct_opener.open(f"{self.endpoint}/minio/health/cluster", timeout=5).close()

    def get_proxy_url(self, port):
        return f"s3://{self.KEY_ID}:{self.SECRET}@{self.BUCKET}/scaler?endpoint=http://{self.host}:{port}"


STORE_SERVERS = {"builtin": Builtin, "file": FileServer, "redis": Redis, "memcached": Memcached, "s3": Minio}
