"""Formats a cluster's status in the Prometheus text exposition format."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from scaler.protocol.status import Status

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4

_GROUP_STATES = ("starting", "running", "draining", "disconnected", "releasing")
_OUTCOMES = ("done", "failed", "cancelled")


def format_metrics(status: Status) -> bytes:
    return generate_latest(_StatusCollector(status))


class _StatusCollector(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        yield GaugeMetricFamily("scaler_clients", "Connected clients.", status.clients)
        yield GaugeMetricFamily("scaler_objects", "Referenced objects and results.", status.objects)
        yield GaugeMetricFamily("scaler_stored_bytes", "Total size of stored objects.", status.stored_bytes)
        yield GaugeMetricFamily("scaler_scheduler_memory_bytes", "Resident memory.", status.scheduler_memory_bytes)

        busy, starting = status.busy_workers, sum(group.expected_workers for group in status.groups)
        workers = {"busy": busy, "idle": status.workers - busy, "starting": starting}
        yield _make_gauge("scaler_workers", "Workers.", "state", workers)
        groups = dict.fromkeys(_GROUP_STATES, 0) | Counter(group.state for group in status.groups)
        yield _make_gauge("scaler_groups", "Worker groups.", "state", groups)
        unfinished = {state: getattr(status.tasks, state) for state in ("blocked", "queued", "running")}
        yield _make_gauge("scaler_tasks", "Unfinished tasks.", "state", unfinished)
        queued: Counter[str] = Counter()
        for queue in status.queues:
            queued[",".join(queue.tags)] += queue.queued
        yield _make_gauge("scaler_queued_tasks", "Runnable tasks not yet assigned.", "tags", queued)
        unservable = sum(queue.queued for queue in status.queues if not queue.workers)
        yield GaugeMetricFamily("scaler_unservable_tasks", "Queued tasks that no connected worker can run.", unservable)
        butlers = {butler.url: int(not butler.problem) for butler in status.butlers}
        yield _make_gauge("scaler_butler_up", "0 if the last request to the Butler failed.", "butler", butlers)

        finished = CounterMetricFamily("scaler_finished_tasks", "Finished tasks.", labels=["outcome"])
        by_function = CounterMetricFamily("scaler_function_tasks", "Finished tasks.", labels=["function", "outcome"])
        for outcome in _OUTCOMES:
            finished.add_metric([outcome], getattr(status.tasks, outcome))
            for function in status.functions:
                by_function.add_metric([function.name, outcome], getattr(function, outcome))
        yield finished
        yield by_function


def _make_gauge(name: str, help_text: str, label: str, values: Mapping[str, int]) -> Metric:
    """Return the gauge `name`, described by `help_text`, with one sample per item of `values`, keyed by `label`."""
    family = GaugeMetricFamily(name, help_text, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family
