"""Makes the HTTP calls that the autoscaler plans, and reports their responses as events."""

import asyncio
import logging
import os
import time
from collections.abc import Callable

import msgspec

from scaler.protocol.status import ButlerCallStatus
from scaler.protocol.webhooks import GroupListing, WorkerResponse
from scaler.scheduler.core.autoscaling import records
from scaler.scheduler.core.autoscaling.records import ButlerCall, ButlerResponse
from scaler.scheduler.core.events import ButlerCallCompleted, Event
from scaler.transport.credentials import derive_butler_credential
from scaler.transport.webhook_client import ButlerCallError, Response, WebhookSession, format_excerpt

logger = logging.getLogger(__name__)

UNSUPPORTED_STATUSES = (404, 405, 501)


class ButlerClient:
    def __init__(
        self, token: str, report_event: Callable[[Event], None], report_crash: Callable[[BaseException], None]
    ) -> None:
        self._report_event = report_event
        self._report_crash = report_crash
        self._idempotency_prefix = os.urandom(12).hex()  # request numbers start again after a restart
        self._tasks: set[asyncio.Task[ButlerResponse]] = set()
        self._session = WebhookSession(derive_butler_credential(token))

    @property
    def has_pending_calls(self) -> bool:
        return bool(self._tasks)

    def start_call(self, call: ButlerCall) -> None:
        match call:
            case records.RequestCall():
                task = asyncio.create_task(self._request_workers(call))
            case records.ReleaseCall():
                task = asyncio.create_task(self._release_groups(call))
            case records.ListCall():
                task = asyncio.create_task(self._list_groups(call))
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._session.aclose()

    def _on_task_done(self, task: asyncio.Task[ButlerResponse]) -> None:
        self._tasks.remove(task)
        if task.cancelled():
            return
        if error := task.exception():
            self._report_crash(error)
        else:
            self._report_event(task.result())

    async def _request_workers(self, call: records.RequestCall) -> ButlerResponse:
        key = f"{self._idempotency_prefix}-{call.number}"
        try:
            worker_response = await self._post(
                call, "/request", lambda response: response.decode_json(WorkerResponse), key
            )
        except ButlerCallError as error:
            is_response_lost = error.status is None and (error.was_sent or call is call.butler.unacknowledged_request)
            return records.RequestFailed(call, str(error), is_response_lost)
        return records.RequestSucceeded(call, worker_response)

    async def _release_groups(self, call: records.ReleaseCall) -> ButlerResponse:
        try:
            await self._post(call, "/release", Response.raise_for_status)
        except ButlerCallError as error:
            return records.ReleaseCompleted(call, str(error))
        return records.ReleaseCompleted(call)

    async def _list_groups(self, call: records.ListCall) -> ButlerResponse:
        try:
            listing = (await self._session.send_request(call.butler.url + "/groups")).decode_json(GroupListing)
        except ButlerCallError as error:
            return records.ListFailed(call, is_supported=error.status not in UNSUPPORTED_STATUSES)
        return records.ListSucceeded(call, listing)

    async def _post[T](
        self,
        call: records.RequestCall | records.ReleaseCall,
        path: str,
        decode: Callable[[Response], T],
        idempotency_key: str = "",
    ) -> T:
        """Post the body of `call` to `path` with `idempotency_key`, log the call, and `decode` the response."""
        url, body, made_at, started_at = call.butler.url, msgspec.json.encode(call.body), time.time(), time.monotonic()

        def log_call(response_text: str, *, ok: bool) -> None:
            seconds = time.monotonic() - started_at
            entry = ButlerCallStatus(made_at, seconds, url, path, format_excerpt(body), ok, response_text)
            self._report_event(ButlerCallCompleted(entry))

        try:
            response = await self._session.send_request(url + path, body, idempotency_key=idempotency_key)
            result = decode(response)
        except ButlerCallError as error:
            log_call(str(error), ok=False)
            logger.warning("%s failed: the Butler at %s %s", path, url, ascii(str(error))[1:-1])
            raise
        log_call(format_excerpt(response.body), ok=True)
        return result
