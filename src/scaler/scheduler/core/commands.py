"""The commands that the core returns to the server, and the outbox that collects them. See also `ButlerCall`."""

from msgspec import Struct

from scaler.protocol.messages import Evict, Message, StopTasks, TaskResults
from scaler.protocol.values import Id, Value
from scaler.scheduler.core.state import ConnectionId, Group, Peer, Session


class Send(Struct, gc=False):
    connection: ConnectionId
    messages: list[Message]


class Refuse(Struct):
    """Send `Refused` with `reason`, log it, and close the connection."""

    connection: ConnectionId
    reason: str


class Abort(Struct):
    """Close the connection without flushing its write buffer."""

    connection: ConnectionId


class CheckProcess(Struct):
    """Report `ProcessDied` if the disconnected peer `session`, which ran on this machine, has exited."""

    session: int
    process_id: int


class DeleteKeys(Struct, gc=False):
    keys: list[str]


class ListSessionKeys(Struct):
    """List the store's keys of `session`, and report `KeysListed`."""

    session: int


class SaveClientTimeout(Struct):
    """Record the timeout of `session` in the store for the next scheduler, or delete the record if it is None."""

    session: int
    timeout_seconds: float | None


class Log(Struct):
    text: str


class StartShutdown(Struct):
    """A client has called `shutdown()`."""


type Command = (
    Send | Refuse | Abort | CheckProcess | DeleteKeys | ListSessionKeys | SaveClientTimeout | Log | StartShutdown
)


class Outbox:
    """Collects the commands for one batch of events, and merges the messages to each peer."""

    def __init__(self) -> None:
        self.commands: list[Command] = []  # these precede the merged messages
        self.messages: dict[Peer, list[Message]] = {}
        self.outcomes: dict[Session, dict[Id, Value]] = {}
        self.outcomes_with_references: list[tuple[Session, Id]] = []
        self.cancellations: dict[Group, list[Id]] = {}
        self.evictions: dict[Group, list[str]] = {}
        self.deletions: list[str] = []

    def send(self, peer: Peer, message: Message) -> None:
        self.messages.setdefault(peer, []).append(message)

    def send_first(self, peer: Peer, message: Message) -> None:
        """Send `message` to the connected `peer` ahead of this batch's outcomes and other messages."""
        assert peer.connection is not None
        self.commands.append(Send(peer.connection, [message]))

    def take_commands(self) -> list[Command]:
        """Return and clear the commands. Messages to disconnected peers are dropped; a reconnection resynchronizes.

        Results go first, because a `Sync` implies that they have arrived, and a woken worker may preempt us.
        """
        commands, messages = self.commands, self.messages
        if self.outcomes:
            for session, values in self.outcomes.items():
                if values and session.connection is not None:
                    commands.append(Send(session.connection, [TaskResults(values), *messages.pop(session, ())]))
            self.outcomes.clear()
        while self.cancellations:
            group, ids = self.cancellations.popitem()
            self.send(group, StopTasks(ids))
        while self.evictions:
            group, keys = self.evictions.popitem()
            self.send(group, Evict(keys))
        if messages:
            for peer, batch in messages.items():
                if peer.connection is not None:
                    commands.append(Send(peer.connection, batch))
            messages.clear()
        if self.deletions:
            commands.append(DeleteKeys(self.deletions))
            self.deletions = []
        self.commands = []
        return commands
