"""The group's agent: it delivers events to the state machine and executes the commands that it returns."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import cached_property
from typing import Any

from scaler.errors import ScalerError
from scaler.protocol.messages import GroupHello, MemoryUse, Message
from scaler.protocol.process import CallBatch
from scaler.protocol.values import FUNCTION_RUNTIME, PYTHON_RUNTIME, WorkerSpec
from scaler.system.usage import get_memory_usage
from scaler.transport.registration import get_process_origin
from scaler.worker.group import events
from scaler.worker.group.detection import detect_machine, partition_resources
from scaler.worker.group.events import Event
from scaler.worker.group.object_transfers import ObjectTransfers
from scaler.worker.group.process_manager import ProcessManager
from scaler.worker.group.scheduler_connection import SchedulerConnection
from scaler.worker.group.state_machine import GroupStateMachine
from scaler.worker.runtimes.external import CallTranslator
from scaler.worker.runtimes.fork_server import ForkServerClient
from scaler.worker.settings import GroupSettings
lazy from scaler.worker.group.spot import wait_for_spot_notice

logger = logging.getLogger(__name__)

# By default a group drains for this fraction of its lifetime, up to MAX_DRAIN_SECONDS.
DRAIN_FRACTION = 0.1
MAX_DRAIN_SECONDS = 300.0
MAX_EXIT_MARGIN_SECONDS = 30.0  # it exits before its lifetime ends, because the provider's clock started earlier


class Agent:
    def __init__(
        self, settings: GroupSettings, token: str, fork_server: ForkServerClient, on_joined: Callable[[], object]
    ) -> None:
        """`on_joined` is called once, when the group first joins the scheduler."""
        self._settings = settings
        self._on_joined = on_joined
        self._loop = asyncio.get_running_loop()
        self._exited: asyncio.Future[None] = self._loop.create_future()
        self._background_tasks: set[asyncio.Task[Any]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._shares = partition_resources(
            detect_machine(), settings.worker_count, settings.tags, os.environ, share_gpus=settings.share_gpus
        )
        self._state_machine = GroupStateMachine(settings.worker_count, waits_for_preload=settings.has_startup_code)
        self._scheduler = scheduler = SchedulerConnection(settings, token, self._handle_events)
        self._processes = processes = ProcessManager(
            fork_server,
            self._shares,
            self._start_task,
            self._handle_events,
            scheduler.send_output,
            is_external=bool(settings.command),
        )
        # An executor may return an event, which is handled after the remaining commands.
        self._executors: dict[type, Callable[[Any], Event | None]] = {
            events.SetTimer: self._set_timer,
            events.Exit: self._exit,
            events.JoinCluster: self._join_cluster,
            events.LeaveCluster: lambda _: scheduler.leave_cluster(),
            events.SendToScheduler: lambda command: scheduler.send(command.messages),
            events.ReportMemoryUse: self._report_memory_use,
            events.SpawnProcess: processes.spawn_process,
            events.SendToProcess: self._send_to_program if settings.command else self._send_to_process,
            events.RevokeCalls: processes.revoke_calls,
            events.ReadDeadline: processes.read_deadline,
            events.ReadProgress: processes.read_progress,
            events.InterruptCall: processes.interrupt_call,
            events.KillProcess: processes.kill_process,
            events.FetchInputs: lambda command: self._transfers.fetch_inputs(command),
            events.PrefetchObjects: lambda command: self._transfers.prefetch_objects(command),
            events.EvictObjects: lambda command: self._transfers.evict_objects(command),
            events.StoreResults: lambda command: self._transfers.store_results(command),
        }

    async def serve(self) -> None:
        """Run until the state machine commands `Exit` or the fork server dies, and raise the error if there is one."""
        self._loop.add_signal_handler(signal.SIGINT, self._handle_events, [events.ShutdownRequested()])
        self._loop.add_signal_handler(signal.SIGTERM, self._start_draining, "received SIGTERM")
        self._start_task(self._watch_fork_server())
        if self._settings.lifetime_seconds:
            self._start_task(self._watch_lifetime(self._settings.lifetime_seconds))
        if self._settings.spot_notice:
            self._start_task(self._watch_spot_notice(*self._settings.spot_notice))
        self._handle_events([events.Started()])
        try:
            await self._exited
        finally:
            for task in self._background_tasks:
                task.cancel()
            await self._scheduler.close()
            self._loop.remove_signal_handler(signal.SIGINT)
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # a KeyboardInterrupt would abort the caller's cleanup

    def _handle_events(self, incoming: Sequence[Event | Message]) -> None:
        while incoming and not self._exited.done():
            answers = []
            try:
                for command in self._state_machine.handle(incoming, time.monotonic()):
                    if (answer := self._executors[type(command)](command)) is not None:
                        answers.append(answer)
            except Exception as error:  # commands have been lost, so the state no longer matches the processes
                self._exit(events.Exit(error))
            incoming = answers

    def _start_task(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        """Run `coroutine` in the background. If it raises, the group shuts down."""

        def on_done(task: asyncio.Task[Any]) -> None:
            self._background_tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._handle_events([events.ShutdownRequested(error)])

        task = self._loop.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(on_done)

    # Sources of events.

    def _start_draining(self, reason: str) -> None:
        logger.info("draining: %s", reason)
        self._handle_events([events.DrainRequested()])

    async def _watch_fork_server(self) -> None:
        await self._processes.fork_server_exited.wait()
        self._exit(events.Exit(ScalerError("the group's fork server was killed")))

    async def _watch_lifetime(self, lifetime_seconds: float) -> None:
        default_drain_seconds = min(lifetime_seconds * DRAIN_FRACTION, MAX_DRAIN_SECONDS)
        drain_seconds = min(self._settings.drain_seconds or default_drain_seconds, lifetime_seconds)
        await asyncio.sleep(lifetime_seconds - drain_seconds)
        self._start_draining(f"its time limit is near ({drain_seconds:g} seconds remain)")
        await asyncio.sleep(drain_seconds - min(drain_seconds * DRAIN_FRACTION, MAX_EXIT_MARGIN_SECONDS))
        self._handle_events([events.ShutdownRequested()])

    async def _watch_spot_notice(self, provider: str, metadata_url: str | None) -> None:
        await wait_for_spot_notice(provider, metadata_url)
        self._start_draining(f"{provider} announced the preemption of this machine")

    # Executors of commands.

    def _set_timer(self, command: events.SetTimer) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(command.delay_seconds, self._handle_events, [events.TimerFired()])

    def _exit(self, command: events.Exit) -> None:
        if self._exited.done():
            return
        if command.error:
            self._exited.set_exception(command.error)
        else:
            self._exited.set_result(None)

    def _join_cluster(self, command: events.JoinCluster) -> None:
        settings = self._settings
        group_id = settings.group_id or f"{os.uname().nodename}-{os.getpid()}-{os.urandom(3).hex()}"
        worker_ids = settings.worker_ids or [f"{group_id}/{index}" for index in range(settings.worker_count)]
        runtimes = tuple(FUNCTION_RUNTIME + name for name in command.function_names)
        if not settings.command:
            runtimes = (PYTHON_RUNTIME, *runtimes)
        offers = [
            WorkerSpec(id, runtimes, tuple(dict.fromkeys(share.tags + settings.reserved_for)), settings.reserved_for)
            for id, share in zip(worker_ids, self._shares, strict=True)
        ]
        hello = GroupHello(get_process_origin(), group_id, offers, settings.group_id is not None)
        self._start_task(
            self._scheduler.maintain_connection(hello, self._state_machine.add_recovery_state, self._on_joined)
        )

    def _report_memory_use(self, _: events.ReportMemoryUse) -> None:
        self._scheduler.send([MemoryUse(*get_memory_usage())])

    def _send_to_process(self, command: events.SendToProcess) -> None:
        self._processes.send(command.process_number, command.message, self._scheduler.process_welcome)

    def _send_to_program(self, command: events.SendToProcess) -> None:
        if isinstance(command.message, CallBatch):  # an external program caches nothing, so it needs no `Evict`
            self._translator.send_work(command.process_number, command.message)

    # These need the store, which is known once the group has joined.

    @cached_property
    def _transfers(self) -> ObjectTransfers:
        assert self._scheduler.object_manager
        return ObjectTransfers(self._scheduler.object_manager, self._start_task, self._handle_events)

    @cached_property
    def _translator(self) -> CallTranslator:
        assert self._scheduler.object_manager
        return CallTranslator(
            self._scheduler.object_manager, self._start_task, self._processes.send, self._processes.deliver_messages
        )
