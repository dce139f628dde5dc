"""The real scheduler core, with fake Butlers too."""

from itertools import count
from math import ceil

from scaler.protocol import messages
from scaler.protocol.webhooks import GroupListing, WorkerGroup, WorkerResponse
from scaler.scheduler.core.autoscaling import records
from scaler.scheduler.core.events import AutoscalerTick
from scaler.scheduler.core.scheduler import TICK_SECONDS
from tests.scheduler.harness import Cluster


class FakeButler:
    """Grants what is requested, up to `max_groups`. Its groups connect only in `connect_groups`."""

    _group_numbers = count(1)

    def __init__(self, group_size=1, max_groups=1000):
        self.group_size = group_size
        self.max_groups = max_groups
        self.groups = {}  # the tags of each unreleased group, by id
        self.requests = []
        self.releases = []  # each id, once per attempt
        self.listing = None  # None if it has no such endpoint
        self.release_error = ""

    def handle_request(self, request):
        """Tests replace this. It may also return an error message, or None to leave `request` unanswered."""
        grants = []
        for demand in request.body.tasks:
            for _ in range(min(ceil(demand.workers / self.group_size), self.max_groups - len(self.groups))):
                self.groups[id := f"started-{next(self._group_numbers)}"] = demand.tags
                grants.append(WorkerGroup(id, ["worker"] * self.group_size))
        return WorkerResponse(grants)

    def handle_call(self, call):
        """Return the response to `call`, or None if there is none."""
        match call:
            case records.RequestCall():
                self.requests.append(call)
                if isinstance(response := self.handle_request(call), str):
                    return records.RequestFailed(call, response, is_response_lost=response == "lost")
                return response and records.RequestSucceeded(call, response)
            case records.ReleaseCall():
                self.releases += call.body.worker_group_ids
                for id in () if self.release_error else call.body.worker_group_ids:
                    self.groups.pop(id, None)
                return records.ReleaseCompleted(call, self.release_error)
        if self.listing is None:
            return records.ListFailed(call, is_supported=False)
        return records.ListSucceeded(call, GroupListing(self.listing))


class ScalingCluster(Cluster):
    def __init__(self, *butlers, responsiveness=0.5):
        self.butlers = {f"butler-{index}": butler for index, butler in enumerate(butlers)}
        super().__init__(butler_urls=list(self.butlers), responsiveness=responsiveness)

    def run_autoscaler(self):
        self.other_commands = []
        self.handle(AutoscalerTick())
        calls = [call for call in self.other_commands if hasattr(call, "butler")]
        self.handle(*filter(None, [self.butlers[call.butler.url].handle_call(call) for call in calls]))
        for number in [number for number in self.groups if messages.ShuttingDown(True) in self.received[number]]:
            self.send_messages(number, messages.CloseSession())
        self.check_invariants()

    def advance_time(self, seconds):
        for _ in range(round(seconds / TICK_SECONDS)):
            super().advance_time(TICK_SECONDS)
            self.run_autoscaler()

    def connect_groups(self, butler, **options):
        """Connect every starting group of `butler` with `options`, and return their workers."""
        connected_ids = {group.id for group in self.core.state.groups.values()}
        return [
            worker
            for id, tags in butler.groups.items()
            if id not in connected_ids
            for worker in self.add_group(butler.group_size, id=id, from_butler=True, **({"tags": tags} | options))
        ]
