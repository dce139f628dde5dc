"""Task output that cannot be sent to the scheduler yet. No I/O and no clock."""

from collections import Counter, deque

from scaler.protocol.messages import Output

MAX_BUFFERED_MESSAGES = 1000  # of at most 64 Ki characters each


class OutputBuffer:
    """Keeps the latest output, and counts what it drops so that each client can be notified."""

    def __init__(self) -> None:
        self.outputs: deque[Output] = deque()
        self._dropped_character_counts: Counter[int] = Counter()  # by owner

    def append(self, output: Output) -> None:
        self.outputs.append(output)
        if len(self.outputs) > MAX_BUFFERED_MESSAGES:
            self._drop_oldest()

    def drop_all(self) -> None:
        while self.outputs:
            self._drop_oldest()

    def take_all(self) -> list[Output]:
        """Empty the buffer. Return a notice for each client whose output was dropped, and then the kept output."""
        cause = "a worker group could not send them to the scheduler"
        notices = [
            Output(owner, f"scaler: {count} characters of task output were dropped: {cause}\n", is_error=True)
            for owner, count in self._dropped_character_counts.items()
        ]
        outputs = [*notices, *self.outputs]
        self.outputs.clear()
        self._dropped_character_counts.clear()
        return outputs

    def _drop_oldest(self) -> None:
        output = self.outputs.popleft()
        self._dropped_character_counts[output.owner] += len(output.text)
