"""The real scheduler core with fake peers, and the real dashboard that serves its state."""

import asyncio
import http.client
import threading
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from scaler.monitor.access import DashboardEndpoint
from scaler.monitor.dashboard import Dashboard
from scaler.transport.credentials import load_token
from tests.scheduler.harness import Cluster


class FakeCluster(Cluster):
    def __init__(self, **config):
        super().__init__(records_history=True, **config)
        self.is_stopping = False

    def get_update(self, *, since=float("-inf"), from_period=0):
        return self.core.history.get_update(self.now, since=since, from_period=from_period)


@contextmanager
def serve_dashboard(cluster, address="0"):
    """Serve `cluster` at `address`, and yield the URL. Another thread reads the core: do not change it meanwhile."""
    endpoint, token = DashboardEndpoint.listen(address), load_token()
    dashboard = Dashboard(endpoint, token, cluster.get_status, cluster.get_update, lambda: cluster.is_stopping)
    with endpoint.listener, closing(asyncio.new_event_loop()) as loop:
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            asyncio.run_coroutine_threadsafe(dashboard.start(), loop).result()
            yield endpoint.get_url(token)
        finally:
            asyncio.run_coroutine_threadsafe(dashboard.close(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


def send_request(url, path, method="GET", **headers):
    """Request `path` with the credential in `url`, and return the response with its `text`. None omits a header."""
    parts = urlsplit(url)
    headers = {"Authorization": f"Bearer {parts.fragment}", **headers}
    with closing(http.client.HTTPConnection(parts.hostname, parts.port, timeout=60)) as connection:
        connection.request(method, path, headers={name: value for name, value in headers.items() if value is not None})
        response = connection.getresponse()
        response.text = response.read().decode()
    return response
