"""Forwards task output to clients, and reports how much of it was dropped."""

from collections import Counter

from scaler.protocol.messages import Output
from scaler.scheduler.core.commands import Outbox
from scaler.scheduler.core.recovery import Recovery
from scaler.scheduler.core.state import ClusterState, Session

# Output that is still buffered for a client once its connection is congested: minutes of reading at a terminal.
MAX_CONGESTED_CHARACTERS = 12 * 2**20


class OutputForwarder:
    def __init__(self, state: ClusterState, outbox: Outbox, recovery: Recovery) -> None:
        self._sessions = state.sessions
        self._outbox = outbox
        self._recovery = recovery
        self._congested_characters: dict[int, int] = {}  # by session number: sent since the congestion began
        self._dropped_characters: Counter[int] = Counter()  # by session number: not yet reported

    def forward_output(self, output: Output) -> None:
        number, session = output.owner, self._sessions.get(output.owner)
        is_buffer_full = self._congested_characters.get(number, 0) >= MAX_CONGESTED_CHARACTERS
        if session and session.connection is not None and not is_buffer_full:
            self._outbox.send_first(session, output)
            if number in self._congested_characters:
                self._congested_characters[number] += len(output.text)
        elif session or self._recovery.is_window_open:
            self._dropped_characters[number] += len(output.text)

    def on_congested(self, session: Session) -> None:
        self._congested_characters.setdefault(session.number, 0)

    def on_writable(self, session: Session) -> None:
        """Report dropped output to `session`, which has reconnected or has caught up with reading."""
        self._congested_characters.pop(session.number, None)
        if character_count := self._dropped_characters.pop(session.number, 0):
            notice = (
                f"scaler: the scheduler dropped {character_count:,} characters of task output "
                "while this client was disconnected or not reading\n"
            )
            self._outbox.send_first(session, Output(session.number, notice, is_error=True))

    def remove_session(self, number: int) -> None:
        self._congested_characters.pop(number, None)
        self._dropped_characters.pop(number, None)
