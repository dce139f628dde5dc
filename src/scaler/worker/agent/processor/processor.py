from typing import Self

from scaler import task_context


class Processor:
    @classmethod
    def get_current_processor(cls) -> Self | None:
        """None outside a worker process."""
        return cls() if task_context.current else None
