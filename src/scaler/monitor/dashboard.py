"""The dashboard's read-only HTTP server, which runs on the scheduler's event loop."""

import hmac
import logging
import time
from collections.abc import Callable
from importlib.resources import files
from pathlib import PurePath
from typing import Protocol

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from scaler.monitor.access import DashboardEndpoint, derive_dashboard_credential, is_allowed_host
from scaler.monitor.metrics import CONTENT_TYPE, format_metrics
from scaler.protocol.status import Status, Update

logger = logging.getLogger(__name__)

MIN_POLL_SECONDS = 1.0
# The poll interval is this multiple of an update's CPU time, which limits each page to 2% of the scheduler's CPU.
POLL_INTERVAL_FACTOR = 50
MAX_POLL_SECONDS = 10.0

_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_SECURITY_HEADERS = {
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class UpdateSource(Protocol):
    def __call__(self, *, since: float, from_period: int) -> Update: ...


class Dashboard:
    """Serves the page, /update, /metrics and /health on `endpoint`, with a credential derived from `token`.

    `get_status`, `get_update` and `is_stopping` supply the data for /metrics, /update and /health.
    """

    def __init__(
        self,
        endpoint: DashboardEndpoint,
        token: str,
        get_status: Callable[[], Status],
        get_update: UpdateSource,
        is_stopping: Callable[[], bool],
    ) -> None:
        self._endpoint = endpoint
        self._get_status = get_status
        self._get_update = get_update
        self._is_stopping = is_stopping
        self._allowed_hosts = endpoint.get_allowed_hosts()
        self._expected_authorization = f"Bearer {derive_dashboard_credential(token)}".encode()
        self._started_at = str(time.time())  # lets a page detect a scheduler restart
        self._assets = {asset.name: asset.read_bytes() for asset in (files("scaler.monitor") / "assets").iterdir()}

        application = web.Application(middlewares=[self._check_host_and_origin])
        application.on_response_prepare.append(_add_security_headers)
        application.router.add_get("/update", self._serve_update)
        application.router.add_get("/metrics", self._serve_metrics)
        application.router.add_get("/health", self._serve_health)
        application.router.add_get("/{name:.*}", self._serve_asset)
        self._runner = web.AppRunner(application, access_log=None, logger=logger, shutdown_timeout=1)

    async def start(self) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, self._endpoint.listener).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    @web.middleware
    async def _check_host_and_origin(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "")
        if not is_allowed_host(host, self._allowed_hosts):
            names = ", ".join(sorted(self._allowed_hosts))
            raise web.HTTPForbidden(text=f"the Host header must be an IP address or one of: {names}")
        if request.headers.get("Origin") not in (None, f"http://{host}", f"https://{host}"):
            raise web.HTTPForbidden(text="cross-origin requests are not allowed")
        return await handler(request)

    def _check_credential(self, request: web.Request) -> None:
        authorization = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(authorization, self._expected_authorization):
            message = "the credential is missing or wrong: use the fragment (after #) of the dashboard's URL"
            raise web.HTTPUnauthorized(text=message, headers={"WWW-Authenticate": "Bearer"})

    async def _serve_update(self, request: web.Request) -> web.Response:
        self._check_credential(request)
        start_cpu_seconds = time.thread_time()
        try:
            since, period = float(request.query.get("since", "-inf")), int(request.query.get("period", 0))
        except ValueError:
            raise web.HTTPBadRequest(text="`since` must be a number, and `period` an integer") from None
        body = msgspec.json.encode(self._get_update(since=since, from_period=period))
        cpu_seconds = time.thread_time() - start_cpu_seconds
        poll_seconds = min(max(MIN_POLL_SECONDS, cpu_seconds * POLL_INTERVAL_FACTOR), MAX_POLL_SECONDS)
        headers = {"Scaler-Poll-Seconds": f"{poll_seconds:.1f}", "Scaler-Started-At": self._started_at}
        return web.Response(body=body, content_type="application/json", headers=headers)

    async def _serve_metrics(self, request: web.Request) -> web.Response:
        self._check_credential(request)
        return web.Response(body=format_metrics(self._get_status()), headers={"Content-Type": CONTENT_TYPE})

    async def _serve_health(self, _: web.Request) -> web.Response:
        return web.Response(status=503, text="stopping\n") if self._is_stopping() else web.Response(text="ok\n")

    async def _serve_asset(self, request: web.Request) -> web.Response:
        """Serve the static file that `request` names. Assets contain no cluster data, so they need no credential."""
        name = request.match_info["name"] or "index.html"
        if name not in self._assets:
            raise web.HTTPNotFound
        content_type = _CONTENT_TYPES.get(PurePath(name).suffix, "text/plain")
        return web.Response(body=self._assets[name], content_type=content_type, charset="utf-8")


async def _add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_SECURITY_HEADERS)
