"""A function that is serialized for the tasks of one map."""

import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from scaler.client.core.records import Receiver, Submission, TaskTemplate
from scaler.client.task_serializer import NamedCall, TaskSerializer
from scaler.protocol.values import Id, Profiling
from scaler.serialization import named
from scaler.serialization.task_encoder import Arguments, PreparedCall


@dataclass(slots=True)
class BoundFunction:
    """The serialized function of a map, with the options of its tasks. It implements `MapFunction`."""

    serializer: TaskSerializer
    prepared: PreparedCall | NamedCall
    create_template: Callable[[], TaskTemplate]
    timeout_seconds: float

    def create_submission(self, receiver: Receiver) -> Submission:
        return Submission(receiver, self.serializer.scope, self.create_template())

    def add_calls(self, submission: Submission, argument_sets: Iterable[Arguments], first_id: Id) -> None:
        """Append a call to `submission` for each of `argument_sets`, with consecutive ids from `first_id`."""
        timeout_seconds = self.timeout_seconds
        self.serializer.add_calls(submission, self.prepared, argument_sets, first_id, timeout_seconds, Profiling.NONE)

    def get_inline_loader(self) -> Callable[[bytes], Any]:
        return named.decode if isinstance(self.prepared, NamedCall) else pickle.loads

    def get_result_dependencies(self) -> Any:
        return self.prepared.result_dependencies
