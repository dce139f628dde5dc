import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

from scaler.storage.local.directory import get_directory_path

MEBIBYTE = 2**20


def add_url_options(url, **options):
    return f"{url}{'&' if '?' in url else '?'}{urlencode(options)}"


def get_keys(*objects):
    return {stored.key for stored in objects}


def list_cached_keys(host, subdirectory=""):
    """Return the keys in the node cache of `host`: in shared memory, or on disk if `subdirectory` is `disk`."""
    return {path.name[1:] for path in Path(get_directory_path(f"cache-{host}"), subdirectory).glob("oscaler.*")}


@contextmanager
def run_script(script, *arguments):
    """Yield a process that runs `script` on `arguments` with `sys` and `open_store` imported, and kill it after the
    block.
    """
    script = f"import sys\nfrom scaler.storage import open_store\n{script}"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()
