"""Downloads task inputs and uploads results on the object manager's thread pool."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any

from scaler.errors import ScalerError, StorageError
from scaler.protocol.messages import TasksFinished
from scaler.protocol.values import SEQUENCE_BITS, FailureKind, Stored, create_failure
from scaler.storage.object_manager import ObjectManager
from scaler.worker.group import events


class ObjectTransfers:
    """Executes the commands on stored objects. Those that need no transfer return their answering event directly."""

    def __init__(
        self,
        object_manager: ObjectManager,
        start_task: Callable[[Coroutine[Any, Any, Any]], object],
        handle_events: Callable[[Sequence[events.Event]], None],
    ) -> None:
        self._object_manager = object_manager
        self._start_task = start_task
        self._handle_events = handle_events

    def fetch_inputs(self, command: events.FetchInputs) -> events.InputsFetched | None:
        answer = events.InputsFetched(command.process_number, command.first_call)
        if missing_objects := self._object_manager.select_for_download(command.objects):
            self._start_task(self._download_inputs(missing_objects, answer))
            return None
        return answer

    def prefetch_objects(self, command: events.PrefetchObjects) -> None:
        self._object_manager.start_download(command.objects)

    def evict_objects(self, command: events.EvictObjects) -> None:
        self._object_manager.delete_copies(command.keys)

    def store_results(self, command: events.StoreResults) -> events.ResultsStored | None:
        """Write the results of `command` to the store. They are reported afterwards, so a lost group loses none."""
        report, objects = command.report, []
        for task_id, value in report.values.items():
            if type(value.data) is bytes and len(value.data) > command.inline_limit_bytes:  # from an external program
                try:
                    value.data = self._object_manager.write(task_id >> SEQUENCE_BITS, [value.data])
                except StorageError as error:
                    report.values[task_id] = create_failure(FailureKind.STORAGE, str(error))
            if type(value.data) is Stored:
                objects.append(value.data)
        if uploads := self._object_manager.select_for_upload(objects):
            self._start_task(self._upload_results(report, uploads))
            return None
        return events.ResultsStored(report)

    async def _download_inputs(self, objects: list[Stored], answer: events.InputsFetched) -> None:
        with suppress(ScalerError):  # the process that reads the object gets the same error, and reports it
            await asyncio.wrap_future(self._object_manager.start_download(objects))
        self._handle_events([answer])

    async def _upload_results(self, report: TasksFinished, objects: list[Stored]) -> None:
        try:
            await asyncio.wrap_future(self._object_manager.start_upload(objects))
        except ScalerError as error:
            self._object_manager.discard(objects)
            failure = create_failure(FailureKind.STORAGE, str(error))
            report.values = {
                id: failure if type(value.data) is Stored else value for id, value in report.values.items()
            }
        self._handle_events([events.ResultsStored(report)])
