"""The events that the server reports to the core."""

from msgspec import Struct

from scaler.protocol.messages import Message
from scaler.protocol.status import ButlerCallStatus
from scaler.scheduler.core.autoscaling.records import ButlerResponse
from scaler.scheduler.core.state import ConnectionId


class MessagesReceived(Struct, gc=False):
    """From an authenticated connection. Its first message must be a hello."""

    connection: ConnectionId
    messages: list[Message]


class ConnectionLost(Struct):
    connection: ConnectionId


class CongestionChanged(Struct):
    """The connection's write buffer has passed its high-water mark, or has drained."""

    connection: ConnectionId
    is_congested: bool


class ProcessDied(Struct):
    """The response to `CheckProcess`."""

    session: int


class Tick(Struct):
    """Reported every `TICK_SECONDS`, with the scheduler's resident memory."""

    memory_bytes: int = 0


class AutoscalerTick(Struct):
    """Reported every `AUTOSCALER_INTERVAL_SECONDS` if there are Butlers."""


class ButlerCallCompleted(Struct):
    """An entry for the log of calls in the status."""

    entry: ButlerCallStatus


class KeysListed(Struct):
    """The store's keys of the whole cluster, or of one dead client, each with the session number in it."""

    sessions_by_key: dict[str, int | None]
    is_whole_cluster: bool


class ClientTimeoutsLoaded(Struct):
    """What earlier schedulers recorded with `SaveClientTimeout`: seconds by session number."""

    timeouts_seconds: dict[int, float]


# The three steps of a cluster's shutdown, in order.


class ShutdownStarted(Struct):
    """Clients are to fetch their results and leave."""


class ClientsDrained(Struct):
    """The clients have left or timed out, so Butlers' groups are to be released."""


class ShutdownFinished(Struct):
    """The remaining peers are to be notified. Unless `stops_groups`, groups wait for another scheduler."""

    stops_groups: bool


type Event = (
    MessagesReceived
    | ConnectionLost
    | CongestionChanged
    | ProcessDied
    | Tick
    | AutoscalerTick
    | ButlerResponse
    | ButlerCallCompleted
    | KeysListed
    | ClientTimeoutsLoaded
    | ShutdownStarted
    | ClientsDrained
    | ShutdownFinished
)
