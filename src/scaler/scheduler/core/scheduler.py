"""The core's entry point. It maps connections to peers, routes events, and then dispatches tasks."""

from collections.abc import Iterable, Sequence

from msgspec import Struct, field

from scaler.errors import ProtocolError
from scaler.protocol import messages
from scaler.protocol.messages import PING_INTERVAL_SECONDS, Message
from scaler.protocol.values import INLINE_LIMIT_BYTES, SESSION_NUMBERS, TINY_LIMIT_BYTES, StoreAccess
from scaler.scheduler.core import events
from scaler.scheduler.core.autoscaling.autoscaler import Autoscaler
from scaler.scheduler.core.autoscaling.policy import DEFAULT_RESPONSIVENESS
from scaler.scheduler.core.autoscaling.records import ButlerCall
from scaler.scheduler.core.client_events import ClientEvents
from scaler.scheduler.core.commands import (
    Abort,
    CheckProcess,
    Command,
    ListSessionKeys,
    Log,
    Outbox,
    Refuse,
    StartShutdown,
)
from scaler.scheduler.core.dispatcher import Dispatcher
from scaler.scheduler.core.group_events import GroupEvents
from scaler.scheduler.core.monitoring.history import History
from scaler.scheduler.core.monitoring.status import StatusReporter
from scaler.scheduler.core.object_directory import ObjectDirectory
from scaler.scheduler.core.orphan_objects import OrphanFinder
from scaler.scheduler.core.ownership import Ownership
from scaler.scheduler.core.placement.workers import WorkerPool
from scaler.scheduler.core.recovery import Recovery, is_nested_session
from scaler.scheduler.core.state import ClusterState, ConnectionId, Group, Session
from scaler.scheduler.core.task_output import OutputForwarder
from scaler.scheduler.core.transitions import Transitions

TICK_SECONDS = 0.5
GROUP_TIMEOUT_SECONDS = 10.0  # how long a disconnected group keeps its tasks
# Pings are counted instead of seconds, so that a scheduler that was itself suspended removes no group.
MAX_MISSED_PINGS = 10
PRUNE_INTERVAL_SECONDS = 30.0
MAX_FUNCTIONS = 1000  # with statistics, beyond those that have unfinished tasks
INLINE_BUDGET_BYTES = 48 * 2**20  # beyond this, payloads go through the store


class SchedulerConfig(Struct, kw_only=True):
    cluster_id: str = ""
    store: StoreAccess = field(default_factory=lambda: StoreAccess("", "", "off"))
    machine_id: str | None = None  # the processes of disconnected peers on this machine can be checked
    first_session_number: int = 1  # a random one keeps new sessions apart from those of an earlier scheduler
    is_first_start: bool = False  # no earlier scheduler can have existed
    is_protected: bool = True  # clients may not shut the cluster down
    default_timeout_seconds: float = 0  # of tasks
    butler_urls: Sequence[str] = ()
    responsiveness: float = DEFAULT_RESPONSIVENESS
    records_history: bool = False  # for the dashboard


class Scheduler:
    """Only `handle` changes the state. The public attributes are for reading."""

    def __init__(self, config: SchedulerConfig, now: float) -> None:
        self._config = config
        self._outbox = outbox = Outbox()
        self.state = state = ClusterState(now)
        self.objects = objects = ObjectDirectory(outbox)
        self._ownership = ownership = Ownership(outbox, objects)
        self.workers = workers = WorkerPool(outbox)
        self.transitions = transitions = Transitions(state, outbox, objects, ownership, workers)
        is_prefetch_enabled = not (config.butler_urls and config.responsiveness == 1)
        self._dispatcher = Dispatcher(state, outbox, workers, transitions, is_prefetch_enabled=is_prefetch_enabled)
        self.recovery = recovery = Recovery(
            state, objects, ownership, transitions, is_first_start=config.is_first_start
        )
        self.autoscaler = Autoscaler(config.butler_urls, config.responsiveness, state, outbox, workers, transitions)
        self.status = StatusReporter(state, outbox, objects, workers, transitions.failure_log, self.autoscaler)
        self.history = History(state, self.status) if config.records_history else None
        self._orphan_finder = OrphanFinder(state, objects, recovery)
        self._output = output = OutputForwarder(state, outbox, recovery)
        self._clients = ClientEvents(
            state, outbox, objects, ownership, workers, transitions, recovery, output, config.default_timeout_seconds
        )
        timeline = self.history.timeline if self.history else None
        self._groups = GroupEvents(
            state, outbox, objects, workers, transitions, recovery, output, self.autoscaler, timeline
        )
        self._peers: dict[ConnectionId, Session | Group | None] = {}  # None once the connection is being closed
        self._next_session_number = config.first_session_number
        self._is_shutting_down = False
        self._ping_at = now + PING_INTERVAL_SECONDS
        self._prune_at = now + PRUNE_INTERVAL_SECONDS

    @property
    def has_connected_clients(self) -> bool:
        return any(session.connection is not None for session in self.state.sessions.values())

    def handle(self, batch: Iterable[events.Event], now: float) -> Sequence[Command | ButlerCall]:
        """Apply the events in `batch` at the time `now`, dispatch tasks, and return the commands to execute in order.

        Any exception is a bug that leaves the state inconsistent, so the caller must discard this scheduler.
        """
        state = self.state
        state.now = now
        is_autoscaler_due = False
        for event in batch:
            if type(event) is events.MessagesReceived:
                self._on_messages(event.connection, event.messages)
            elif type(event) is events.AutoscalerTick:
                is_autoscaler_due = True
            else:
                self._on_event(event)
        if not (is_paused := self.recovery.is_dispatch_paused):
            self._dispatcher.dispatch_tasks()
        # After dispatching, because a task that a free worker can take is not demand.
        butler_calls = self.autoscaler.plan_calls(now, is_paused=is_paused) if is_autoscaler_due else None
        if self.objects.inline_bytes > INLINE_BUDGET_BYTES or state.inline_limit_bytes == TINY_LIMIT_BYTES:
            self._update_inline_limit()
        if self._outbox.outcomes_with_references:
            self._ownership.transfer_references()
        commands = self._outbox.take_commands()
        return [*commands, *butler_calls] if butler_calls else commands

    def _on_event(self, event: events.Event) -> None:
        state, outbox = self.state, self._outbox
        match event:
            case events.Tick(memory_bytes):
                state.memory_bytes = memory_bytes
                self._on_tick()
            case events.ConnectionLost(connection):
                if peer := self._peers.pop(connection, None):
                    self._disconnect_peer(peer)
                    self._check_process(peer)
            case events.CongestionChanged(connection, is_congested):
                if isinstance(peer := self._peers.get(connection), Session):
                    (self._output.on_congested if is_congested else self._output.on_writable)(peer)
            case events.ProcessDied(number):
                self._on_process_died(number)
            case events.KeysListed(sessions_by_key, is_whole_cluster):
                outbox.deletions += self._orphan_finder.find_orphan_keys(
                    sessions_by_key, is_whole_cluster=is_whole_cluster
                )
            case events.ClientTimeoutsLoaded(timeouts_seconds):
                self.recovery.on_client_timeouts_loaded(timeouts_seconds)
            case events.ButlerCallCompleted(entry):
                self.autoscaler.recent_calls.append(entry)
            case events.ShutdownStarted():
                self._is_shutting_down = True
                for session in state.sessions.values():
                    outbox.send(session, messages.ShuttingDown())
            case events.ClientsDrained():
                self.autoscaler.is_shutting_down = True
            case events.ShutdownFinished(stops_groups):
                for group in state.groups.values():
                    is_released = group.from_butler and bool(self._config.butler_urls)
                    outbox.send(group, messages.ShuttingDown(stops_groups or is_released))
            case _:
                assert not isinstance(event, events.MessagesReceived | events.AutoscalerTick)
                self.autoscaler.on_response(event, state.now)

    # Connections.

    def _on_messages(self, connection: ConnectionId, received: list[Message]) -> None:
        peers = self._peers
        try:
            for message in received:
                if (peer := peers.get(connection)) is None:
                    if connection in peers:
                        return
                    self._on_hello(connection, message)
                elif type(message) in _CONTROL_MESSAGES:
                    self._on_control_message(peer, message)
                elif type(peer) is Session:
                    self._clients.on_message(peer, message)
                else:
                    self._groups.on_message(peer, message)  # type: ignore[arg-type]  # it is a Group
        except ProtocolError as error:
            self._outbox.commands.append(Refuse(connection, str(error)))
            if peer := peers.get(connection):
                self._disconnect_peer(peer)
            peers[connection] = None

    def _on_hello(self, connection: ConnectionId, hello: Message) -> None:
        state = self.state
        if isinstance(hello, messages.ClientHello):
            number = self._choose_session_number(hello.session, state.groups, is_nested=hello.nested)
            has_expired = bool(hello.session) and number not in state.sessions and not self.recovery.may_resume(number)
            session = state.sessions.setdefault(number, Session(number, hello.origin))
            self._attach_connection(session, connection, has_expired=has_expired)
            self._clients.on_hello(session, hello)
            if self._is_shutting_down:
                self._outbox.send(session, messages.ShuttingDown())
        elif isinstance(hello, messages.GroupHello):
            number = self._choose_session_number(hello.session, state.sessions, is_nested=False)
            group = state.groups.get(number) or self._groups.add_group(number, hello)
            self._attach_connection(group, connection, has_expired=False)
            self._groups.on_hello(group, hello)
            text = f"group {hello.id!r} joined from {hello.origin.host!r} with {len(hello.workers)} workers"
            self._outbox.commands.append(Log(text))
        else:
            raise ProtocolError(f"the first message must be a hello, not {type(hello).__name__}")

    def _choose_session_number(
        self, requested_number: int, other_peers: dict[int, Session] | dict[int, Group], *, is_nested: bool
    ) -> int:
        """Return `requested_number`, which none of `other_peers` may have, or an unused number if it is 0.

        `is_nested` selects its parity.
        """
        if requested_number in other_peers or not 0 <= requested_number < SESSION_NUMBERS:
            raise ProtocolError(f"the session number {requested_number} is not free")
        while not requested_number:
            number = self._next_session_number
            self._next_session_number = number % (SESSION_NUMBERS - 1) + 1
            is_unused = number not in self.state.sessions and number not in self.state.groups
            if is_unused and is_nested_session(number) == is_nested:
                return number
        return requested_number

    def _attach_connection(self, peer: Session | Group, connection: ConnectionId, *, has_expired: bool) -> None:
        """Make `connection` the only one of `peer`, and send the `Welcome`, which reports `has_expired`."""
        self._abort_connection(peer)
        self._outbox.messages.pop(peer, None)
        self._peers[connection], peer.connection = peer, connection
        config, worker_count = self._config, self.state.worker_count
        self._outbox.send_first(
            peer,
            messages.Welcome(
                config.cluster_id, peer.number, config.store, config.is_protected, worker_count, has_expired
            ),
        )

    def _abort_connection(self, peer: Session | Group) -> None:
        if peer.connection is not None:
            self._outbox.commands.append(Abort(peer.connection))
            self._peers[peer.connection], peer.connection = None, None

    def _disconnect_peer(self, peer: Session | Group) -> None:
        peer.connection, peer.disconnected_at = None, self.state.now
        if isinstance(peer, Group):
            self.workers.refresh_group(peer)

    def _on_control_message(self, peer: Session | Group, message: Message) -> None:
        if isinstance(message, messages.GetStatus):
            self._outbox.send_first(peer, messages.StatusReport(self.status.get_status()))
        elif isinstance(message, messages.Shutdown):
            if self._config.is_protected:
                raise ProtocolError("the scheduler is in protected mode")
            self._outbox.commands.append(StartShutdown())
        else:
            self._abort_connection(peer)
            if isinstance(peer, Session):
                self._clients.remove_session(peer)
            else:
                self._groups.on_close_session(peer)

    def _check_process(self, peer: Session | Group) -> None:
        if peer.origin.machine == self._config.machine_id:
            self._outbox.commands.append(CheckProcess(peer.number, peer.origin.process_id))

    def _on_process_died(self, number: int) -> None:
        if (session := self.state.sessions.get(number)) and session.connection is None:
            if not session.is_nested:
                self._outbox.commands.append(ListSessionKeys(number))
            self._clients.remove_session(session)
        elif (group := self.state.groups.get(number)) and group.connection is None:
            self._groups.remove_group(group, is_graceful=False)

    # Timers.

    def _on_tick(self) -> None:
        state, now = self.state, self.state.now
        self._clients.on_tick()
        self.recovery.on_tick()
        for group in list(state.groups.values()):
            if group.connection is None and now - group.disconnected_at > GROUP_TIMEOUT_SECONDS:
                self._groups.remove_group(group, is_graceful=False)
        for peer in self._list_peers():
            if peer.connection is None:
                self._check_process(peer)
        if now >= self._ping_at:
            self._ping_at = now + PING_INTERVAL_SECONDS
            self._ping_peers()
        if now >= self._prune_at:
            self._prune_at = now + PRUNE_INTERVAL_SECONDS
            self._prune_unused()
        self.status.warn_of_unschedulable_tasks()
        self.workers.restore_expiring_workers()
        if self.history:
            self.history.record_sample()

    def _list_peers(self) -> list[Session | Group]:
        return [*self.state.groups.values(), *self.state.sessions.values()]

    def _ping_peers(self) -> None:
        for group in list(self.state.groups.values()):
            group.missed_ping_count += 1
            if group.missed_ping_count > MAX_MISSED_PINGS:
                self._abort_connection(group)
                self._groups.remove_group(group, is_graceful=False)
        for peer in self._list_peers():
            self._outbox.send(peer, messages.Ping(self.state.now, self.state.worker_count))

    def _prune_unused(self) -> None:
        state = self.state
        self.workers.index.prune_unused(state.list_workers())
        self.autoscaler.prune_unused()
        for group_numbers in state.groups_by_owner.values():
            group_numbers -= {number for number in group_numbers if number not in state.groups}
        for function in list(state.functions.values())[:-MAX_FUNCTIONS]:
            if not function.unfinished_count:
                state.evicted_functions.add_counts(state.functions.pop(function.key))

    def _update_inline_limit(self) -> None:
        """Lower clients' inline limit above the budget, and restore it below three quarters of the budget."""
        state = self.state
        was_over_budget = state.inline_limit_bytes == TINY_LIMIT_BYTES
        is_over_budget = self.objects.inline_bytes > INLINE_BUDGET_BYTES * (0.75 if was_over_budget else 1)
        if is_over_budget != was_over_budget:
            state.inline_limit_bytes = TINY_LIMIT_BYTES if is_over_budget else INLINE_LIMIT_BYTES
            for session in state.sessions.values():
                self._outbox.send(session, messages.InlineLimit(state.inline_limit_bytes))


_CONTROL_MESSAGES = frozenset((messages.GetStatus, messages.Shutdown, messages.CloseSession))
