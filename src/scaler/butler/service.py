"""Drives the pool state machines: supplies the clock, and executes their commands in thread pools."""

import asyncio
import logging
import signal
import time
import uuid
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Self

from scaler.butler.backend import LOG_TAIL_BYTES, AnswerLostError, BackendError, format_error
from scaler.butler.pool_state import GroupRecord, PoolState
from scaler.butler.provisioner import Provisioner
from scaler.butler.request_planner import RequestPlanner
from scaler.protocol.webhooks import Demand, GroupState, WorkerResponse

logger = logging.getLogger(__name__)

# Other signals leave the groups running, and the next Butler process adopts them.
RELEASE_ALL_SIGNAL = signal.SIGUSR1
TICK_SECONDS = 0.1
# How long a webhook waits for the provider. Slower calls continue in the background, and show in `GET /groups`.
PROVIDER_WAIT_SECONDS = 5
# The scheduler has one request in flight, and retries only the latest.
RESPONSE_CACHE_SIZE = 256


class Service:
    """Implements the webhooks for `provisioners`. Groups outlive the service unless `release_all` is called."""

    def __init__(self, provisioners: Sequence[Provisioner], token: str) -> None:
        self._pool_states = [PoolState(provisioner, _generate_seed) for provisioner in provisioners]
        self._token = token
        self._responses: dict[str, asyncio.Task[WorkerResponse]] = {}
        self._executors: dict[tuple[PoolState, str], ThreadPoolExecutor] = {}
        self._tasks = asyncio.TaskGroup()
        self._state_changed = asyncio.Event()
        self._is_stopping = False

    async def __aenter__(self) -> Self:
        await self._tasks.__aenter__()
        self._tasks.create_task(self._run_tick_loop())
        return self

    async def __aexit__(self, *_: object) -> None:
        """Wait for provider calls in flight, so that the next Butler process can list the groups that they create."""
        self._is_stopping = True
        for executor in self._executors.values():
            executor.shutdown(wait=False, cancel_futures=True)
        await self._tasks.__aexit__(None, None, None)

    async def request_groups(self, demands: Sequence[Demand], idempotency_key: str | None) -> WorkerResponse:
        """Start groups for `demands`. A repeated `idempotency_key` returns the cached response."""
        idempotency_key = idempotency_key or _generate_seed()
        if idempotency_key not in self._responses:
            planner = RequestPlanner(idempotency_key, demands, self._pool_states)
            self._responses[idempotency_key] = self._tasks.create_task(self._execute_plan(planner))
            if len(self._responses) > RESPONSE_CACHE_SIZE:
                del self._responses[next(iter(self._responses))]
        return await asyncio.shield(self._responses[idempotency_key])

    async def release_groups(self, group_ids: Iterable[str]) -> None:
        """Stop the groups in `group_ids`, ignoring ids of other pools. Raise `BackendError` if a stop fails."""
        groups = [
            pool_state.on_release(group_id, time.monotonic())
            for group_id in group_ids
            for pool_state in self._pool_states
            if pool_state.provisioner.scope.owns_group(group_id)
        ]
        self._dispatch_commands()
        deadline = time.monotonic() + PROVIDER_WAIT_SECONDS
        await self._wait_while(lambda: any(group.has_pending_command for group in groups), deadline)
        _raise_errors(_get_stop_errors(groups))

    async def release_all(self) -> None:
        """Stop every group and delete the state files. Raise `BackendError` if a stop or a listing fails."""
        for pool_state in self._pool_states:
            pool_state.on_close(time.monotonic())
        self._dispatch_commands()
        await self._wait_while(lambda: not all(pool_state.is_closed for pool_state in self._pool_states), None)
        errors = []
        for pool_state in self._pool_states:
            errors += _get_stop_errors(pool_state.groups.values())
            if pool_state.listing_error:
                errors.append(f"cannot list pool {pool_state.provisioner.pool.name}: {pool_state.listing_error}")
        _raise_errors(errors)
        for pool_state in self._pool_states:
            pool_state.provisioner.delete_state_files()

    async def get_group_states(self) -> list[GroupState]:
        """Return every group's state. Wait for the first listings, because an omitted group counts as terminated."""
        deadline = time.monotonic() + PROVIDER_WAIT_SECONDS
        await self._wait_while(lambda: any(state.is_first_listing_pending for state in self._pool_states), deadline)
        return [state for pool_state in self._pool_states for state in pool_state.get_group_states()]

    async def _execute_plan(self, planner: RequestPlanner) -> WorkerResponse:
        """Start the groups that `planner` allocates, and reallocate until no start has failed."""
        deadline = time.monotonic() + PROVIDER_WAIT_SECONDS
        await self._wait_while(lambda: planner.is_listing_pending, deadline)
        while True:
            planner.allocate_groups(time.monotonic())
            self._dispatch_commands()
            await self._wait_while(lambda: planner.has_pending_commands and not planner.has_failures, deadline)
            if not planner.has_failures:
                return planner.build_response(time.monotonic())

    async def _wait_while(self, condition: Callable[[], bool], deadline: float | None) -> None:
        """Wait until `condition` is false or the monotonic clock reaches `deadline`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None if deadline is None else deadline - time.monotonic()):
                while condition():
                    await self._state_changed.wait()

    async def _run_tick_loop(self) -> None:
        while not self._is_stopping:
            for pool_state in self._pool_states:
                pool_state.on_tick(time.monotonic())
                if pool_state.begin_listing_if_due(time.monotonic()):
                    self._spawn_task(self._list_groups(pool_state))
            self._dispatch_commands()
            await asyncio.sleep(TICK_SECONDS)

    def _dispatch_commands(self) -> None:
        handlers = {"start": self._start_group, "read_log": self._read_log, "stop": self._stop_group}
        for pool_state in self._pool_states:
            for action, group in pool_state.pop_commands():
                self._spawn_task(handlers[action](pool_state, group))

    def _spawn_task(self, coroutine: Coroutine[None, None, None]) -> None:
        if self._is_stopping:
            coroutine.close()
        else:
            self._tasks.create_task(coroutine).add_done_callback(self._on_task_done)

    def _on_task_done(self, _: object) -> None:
        self._dispatch_commands()
        self._state_changed.set()
        self._state_changed.clear()

    async def _run_in_thread[ResultT](
        self, pool_state: PoolState, call_type: str, function: Callable[[], ResultT]
    ) -> ResultT:
        """Run `function` in a thread pool dedicated to `pool_state` and `call_type`, which isolates slow calls."""
        if self._is_stopping:
            raise asyncio.CancelledError
        if (pool_state, call_type) not in self._executors:
            provisioner = pool_state.provisioner
            self._executors[pool_state, call_type] = ThreadPoolExecutor(
                provisioner.backend.threads, f"{provisioner.pool.name} {call_type}"
            )
        return await asyncio.get_running_loop().run_in_executor(self._executors[pool_state, call_type], function)

    async def _list_groups(self, pool_state: PoolState) -> None:
        """Make the listing call, and report its outcome to `pool_state`."""
        try:
            sightings = await self._run_in_thread(pool_state, "list", pool_state.provisioner.list_groups)
        except Exception as error:
            if format_error(error) != pool_state.listing_error:
                logger.warning("cannot list pool %s: %s", pool_state.provisioner.pool.name, format_error(error))
            pool_state.on_listing_failed(format_error(error), time.monotonic())
        else:
            pool_state.on_listed(sightings, time.monotonic())

    async def _start_group(self, pool_state: PoolState, group: GroupRecord) -> None:
        """Make the start call for `group`, and report its outcome to `pool_state`."""
        provisioner, shape = pool_state.provisioner, group.shape
        assert shape is not None
        start = partial(provisioner.start_group, group.id, shape.worker_count, shape.tags, self._token)
        try:
            handle = await self._run_in_thread(pool_state, "start", start)
        except Exception as error:
            logger.warning("starting %s failed: %s", group.id, format_error(error))
            if isinstance(error, BackendError) and not isinstance(error, AnswerLostError):
                pool_state.on_start_rejected(group, format_error(error), time.monotonic())
                provisioner.scope.rotate_log(group.id, failed=True)
            else:
                pool_state.on_start_unconfirmed(group, format_error(error), time.monotonic())
        else:
            logger.info(
                "started %s (workers: %d, tags: %s)", group.id, shape.worker_count, ", ".join(shape.tags) or "none"
            )
            pool_state.on_started(group, handle, time.monotonic())

    async def _read_log(self, pool_state: PoolState, group: GroupRecord) -> None:
        """Read the log tail of `group`, redact the token, and report it to `pool_state`."""
        backend, handle = pool_state.provisioner.backend, group.handle
        log = ""
        try:
            if handle:
                log = await self._run_in_thread(pool_state, "log", lambda: backend.read_log(group.id, handle))
        except Exception as error:
            log = f"(cannot read the log: {format_error(error)})"
        # A `setup` line such as `env` may have printed the token.
        pool_state.on_log_read(group, log.replace(self._token, "<token>")[-LOG_TAIL_BYTES:], time.monotonic())
        logger.warning("%s failed: %s", group.id, group.reason)

    async def _stop_group(self, pool_state: PoolState, group: GroupRecord) -> None:
        """Make the stop call for `group`, and report its outcome to `pool_state`."""
        provisioner, handle = pool_state.provisioner, group.handle
        assert handle is not None
        try:
            await self._run_in_thread(pool_state, "stop", lambda: provisioner.backend.stop_group(group.id, handle))
        except Exception as error:
            logger.warning("cannot stop %s: %s", group.id, format_error(error))
            pool_state.on_stop_failed(group, format_error(error))
        else:
            logger.info("removed %s", group.id)
            pool_state.on_stopped(group, time.monotonic())
            provisioner.scope.rotate_log(group.id, failed=group.state == "failed")


def _generate_seed() -> str:
    return uuid.uuid4().hex


def _get_stop_errors(groups: Iterable[GroupRecord]) -> list[str]:
    return [f"cannot stop {group.id}: {group.stop_error}" for group in groups if group.stop_error]


def _raise_errors(errors: Sequence[str]) -> None:
    if errors:
        raise BackendError("\n".join(errors))
