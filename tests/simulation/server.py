"""The real scheduler core, with a simulated store and Butler. It only moves events and commands, as the server does."""

import itertools

from msgspec import msgpack

from scaler.protocol import messages
from scaler.protocol.values import SESSION_NUMBERS, Stored
from scaler.protocol.webhooks import GroupListing, GroupState, WorkerGroup, WorkerResponse
from scaler.scheduler.core import commands, events
from scaler.scheduler.core.autoscaling import records
from scaler.scheduler.core.invariants import check_invariants
from scaler.scheduler.core.scheduler import TICK_SECONDS, Scheduler, SchedulerConfig
from scaler.storage.keys import get_session_prefix, parse_session_number
from tests.simulation.group import Group
from tests.simulation.network import Endpoint


class Store:
    def __init__(self):
        self.objects = {}
        self._key_numbers = itertools.count()

    def put(self, session, data):
        key = f"{get_session_prefix('simulated', session)}{next(self._key_numbers)}"
        self.objects[key] = data
        return Stored(key, len(data))

    def read(self, value):
        return msgpack.decode(self.objects[value.data.key] if isinstance(value.data, Stored) else value.data)

    def delete(self, keys):
        for key in keys:
            self.objects.pop(key, None)


class Butler:
    """Supports `/request` and `/release`, and in half of the runs also `/groups`."""

    def __init__(self, world):
        self.groups = {}  # by id; None until it has started
        self.supports_listing = world.clock.random.random() < 0.5
        self._world = world
        self._random = world.clock.random
        self._group_numbers = itertools.count()
        self._responses = {}  # by idempotency key

    def request_workers(self, idempotency_key, body):
        if idempotency_key not in self._responses:
            demands = [demand for demand in body.tasks for _ in range(min(2, demand.workers or 1))]
            self._responses[idempotency_key] = WorkerResponse([self._start_group(tuple(each.tags)) for each in demands])
        return self._responses[idempotency_key]

    def release_groups(self, ids):
        for id in ids:
            if group := self.groups.pop(id, None):
                # A group that the scheduler has timed out may not know it yet.
                is_busy = group.is_alive and not group.core.is_idle and not group.was_partitioned
                assert not is_busy, "a busy group was released"
                group.kill()

    def list_groups(self):
        states = {None: "starting", True: "running", False: "ended"}
        return GroupListing([GroupState(id, states[group and group.is_alive]) for id, group in self.groups.items()])

    def _start_group(self, tags):
        id = f"group-{next(self._group_numbers)}"
        worker_ids = [f"{id}/{index}" for index in range(self._random.randint(1, 2))]
        self.groups[id] = None

        def finish_startup():
            if id in self.groups:
                self.groups[id] = self._world.add_group(Group(self._world, id, tags, worker_ids, from_butler=True))

        self._world.clock.call_later(self._random.choice((0, 0.5, 5)), finish_startup)
        return WorkerGroup(id, worker_ids)


class Server:
    def __init__(self, world):
        self._world = world
        self._clock = clock = world.clock
        self._endpoints = []  # by connection id
        self._pending_events = []
        self._is_alive = True
        self._epoch = clock.random.randrange(1, SESSION_NUMBERS)
        config = SchedulerConfig(
            machine_id="local",
            first_session_number=self._epoch,
            butler_urls=["butler"] if world.butler else [],
            responsiveness=world.responsiveness,
        )
        self.core = Scheduler(config, clock.now)
        self._on_tick()

    def accept_connection(self):
        connection = len(self._endpoints)
        endpoint = Endpoint(
            self._clock,
            messages.FromClient | messages.FromGroup,
            lambda message: self._report_event(events.MessagesReceived(connection, [message])),
            lambda: self._report_event(events.ConnectionLost(connection)),
        )
        self._endpoints.append(endpoint)
        return endpoint

    def kill(self):
        """Close every connection. Frames in flight may or may not be delivered."""
        self._is_alive = False
        for endpoint in self._endpoints:
            if endpoint.is_open and self._clock.random.random() < 0.5:
                endpoint.reset()
            endpoint.close()

    def list_keys(self, prefix=""):
        sessions_by_key = {
            key: parse_session_number(key) for key in self._world.store.objects if key.startswith(prefix)
        }
        self._report_event(events.KeysListed(sessions_by_key, is_whole_cluster=not prefix))

    def _on_tick(self):
        if self._is_alive:
            self._report_event(events.Tick())
            if self._world.butler:
                self._report_event(events.AutoscalerTick())
            self._clock.call_later(TICK_SECONDS, self._on_tick)

    def _report_event(self, event):
        if not isinstance(event, events.Tick | events.AutoscalerTick):
            self._clock.trace("Scheduler <-", event)
        if not self._pending_events:
            self._clock.call_later(self._clock.random.choice((0, 0, 0.001)), self._handle_pending_events)
        self._pending_events.append(event)

    def _handle_pending_events(self):
        batch, self._pending_events = self._pending_events, []
        if self._is_alive:
            for command in self.core.handle(batch, self._clock.now):
                self._execute_command(command)
            if self._clock.random.random() < 0.05:  # sampling suffices, because violations persist
                check_invariants(self.core)

    def _execute_command(self, command):
        clock = self._clock
        match command:
            case commands.Send(connection, sent_messages):
                self._endpoints[connection].send(sent_messages)
            case commands.Refuse(connection, reason):
                self._endpoints[connection].send([messages.Refused(reason)])
            case commands.Abort(connection):
                self._endpoints[connection].close()
            case commands.CheckProcess(session, process_id) if not self._world.peers[process_id].is_alive:
                self._report_event(events.ProcessDied(session))
            case commands.DeleteKeys(keys):
                clock.call_later(clock.sample_latency(), self._world.store.delete, keys)
            case commands.ListSessionKeys(session):
                clock.call_later(clock.sample_latency(), self.list_keys, get_session_prefix("simulated", session))
            case records.RequestCall() | records.ReleaseCall() | records.ListCall():
                clock.call_later(clock.sample_latency(), self._call_butler, command)

    def _call_butler(self, call):
        """While faults are injected, `call` may be refused, or take effect and lose its response."""
        butler, rng = self._world.butler, self._clock.random
        error = rng.choice(("", "", "refused", "lost")) if self._world.has_faults else ""
        match call:
            case records.RequestCall():
                worker_response = error != "refused" and butler.request_workers((self._epoch, call.number), call.body)
                failure = records.RequestFailed(call, error, is_response_lost=error == "lost")
                response = failure if error else records.RequestSucceeded(call, worker_response)
            case records.ReleaseCall():
                butler.release_groups([] if error == "refused" else call.body.worker_group_ids)
                response = records.ReleaseCompleted(call, error)
            case _ if butler.supports_listing and not error:
                response = records.ListSucceeded(call, butler.list_groups())
            case _:
                response = records.ListFailed(call, butler.supports_listing)
        self._clock.call_later(rng.choice((0, 0.01, 1)), self._report_event, response)
