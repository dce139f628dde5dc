import shutil
from contextlib import closing, contextmanager

# These keep Chromium from contacting external hosts.
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
LOOPBACK_ONLY_FLAG = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextmanager
def launch_chromium():
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium")
    assert executable, "Chromium is not on the PATH: run tests/servers/install-browser.sh"
    with sync_playwright() as playwright:
        arguments = [*OFFLINE_FLAGS, LOOPBACK_ONLY_FLAG, "--no-proxy-server", "--disable-gpu"]
        with closing(playwright.chromium.launch(executable_path=executable, args=arguments)) as browser:
            yield browser
