"""The Butler's HTTP server: the webhook routes and their authentication."""

import asyncio
import hmac
import logging
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from scaler.butler.backend import BackendError
from scaler.butler.configuration import Configuration, format_butler_url, load_all_provisioners
from scaler.butler.service import RELEASE_ALL_SIGNAL, Service
from scaler.errors import ConfigurationError
from scaler.protocol.webhooks import IDEMPOTENCY_HEADER, MAX_BODY_BYTES, GroupListing, ReleaseRequest, WorkerRequest
from scaler.transport.address import Address
from scaler.transport.credentials import derive_butler_credential

logger = logging.getLogger(__name__)


async def serve(configuration: Configuration, address: Address, token: str) -> None:
    """Serve the pools of `configuration` on `address`, authenticating with `token`, until a signal arrives."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for signal_number in signal.SIGINT, signal.SIGTERM, RELEASE_ALL_SIGNAL:
        asyncio.get_running_loop().add_signal_handler(signal_number, signals.put_nowait, signal_number)
    service = Service(load_all_provisioners(configuration), token)
    with address.listen() as listener:
        async with service, serve_application(make_application(service, token), listener):
            logger.info("Butler listening on %s", format_butler_url(address.with_bound_port(listener)))
            if await signals.get() == RELEASE_ALL_SIGNAL:
                await service.release_all()


@asynccontextmanager
async def serve_application(application: web.Application, listener: socket.socket) -> AsyncIterator[None]:
    """Serve `application` on `listener` for the duration of the context."""
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()


def make_application(service: Service, token: str) -> web.Application:
    """Return the application that routes webhooks to `service`. Callers need the credential derived from `token`."""
    expected_header = f"Bearer {derive_butler_credential(token)}".encode()

    @web.middleware
    async def authenticate_and_map_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not hmac.compare_digest(request.headers.get("Authorization", "").encode(errors="replace"), expected_header):
            message = "the credential is missing or wrong: the scheduler and the Butler must have the same token"
            raise web.HTTPUnauthorized(text=message, headers={"WWW-Authenticate": "Bearer"})
        try:
            return await handler(request)
        except (msgspec.DecodeError, UnicodeError, RecursionError, ConfigurationError) as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        except BackendError as error:
            raise web.HTTPBadGateway(text=str(error)) from None

    async def on_request(request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=WorkerRequest)
        return _make_json_response(await service.request_groups(body.tasks, request.headers.get(IDEMPOTENCY_HEADER)))

    async def on_release(request: web.Request) -> web.Response:
        await service.release_groups(msgspec.json.decode(await request.read(), type=ReleaseRequest).worker_group_ids)
        return _make_json_response({})

    async def on_groups(_: web.Request) -> web.Response:
        return _make_json_response(GroupListing(await service.get_group_states()))

    application = web.Application(middlewares=[authenticate_and_map_errors], client_max_size=MAX_BODY_BYTES)
    application.router.add_post("/request", on_request)
    application.router.add_post("/release", on_release)
    application.router.add_get("/groups", on_groups, allow_head=False)
    return application


def _make_json_response(body: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), content_type="application/json")
