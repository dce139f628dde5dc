"""One run: programs execute while faults are injected; then the faults stop and the cluster must converge."""

from collections import Counter

from scaler.protocol.messages import RECONNECT_SECONDS
from scaler.scheduler.core.group_events import MAX_CRASHES
from scaler.scheduler.core.invariants import check_invariants
from tests.simulation.group import Group
from tests.simulation.network import Clock
from tests.simulation.program import Program
from tests.simulation.server import Butler, Server, Store

FAULT_SECONDS = 8
CONVERGENCE_SECONDS = 3000


class World:
    def __init__(self, seed, trace=None):
        self.clock = Clock(seed, trace)
        self.random = rng = self.clock.random
        self.peers = []
        self.groups = []
        self.store = Store()
        self.start_counts = Counter()
        self.faults = []
        self.butler = Butler(self) if rng.random() < 0.5 else None
        self.responsiveness = rng.choice((0, 0.5, 0.9, 1))
        fault_count = rng.choice((0, 1, 1, 2, 2, 4, 8))
        self.has_faults = fault_count > 0
        # With fewer faults than the attempt limit, a correct task must not fail.
        self.may_exhaust_attempts = fault_count >= MAX_CRASHES
        self.server = Server(self)
        for _ in range(rng.randint(0, 2)):
            self._add_static_group(rng.choice(((), ("a",), ("b",))))
        if not self.butler:
            self._add_static_group(("a", "b"))
        self.programs = [Program(self) for _ in range(rng.randint(1, 3))]
        for _ in range(fault_count):
            self.clock.call_later(rng.random() * FAULT_SECONDS, self._inject_fault)

    def register_peer(self, peer):
        self.peers.append(peer)
        return len(self.peers) - 1

    def add_group(self, group):
        self.groups.append(group)
        return group

    def on_task_started(self, spec):
        self.start_counts[spec.number] += 1
        assert self.faults or spec.behavior == "crashes" or self.start_counts[spec.number] == 1, "a task ran twice"

    def _add_static_group(self, tags):
        name = f"static-{len(self.groups)}"
        self.add_group(Group(self, name, tags, [f"{name}/{index}" for index in range(self.random.randint(1, 2))]))

    def _inject_fault(self):
        rng = self.random
        fault = rng.choice(
            ("restart", "restart", "partition", "partition", "kill group", "drain", "kill process", "kill client")
        )
        self.faults.append(fault)
        self.clock.trace(f"FAULT: {fault}")
        live_groups = [group for group in self.groups if group.is_alive]
        group = rng.choice(live_groups) if live_groups else None
        if fault == "restart" and self.server:
            server, self.server = self.server, None
            server.kill()
            self.clock.call_later(rng.choice((0.01, 1, 10)), self._restart_scheduler)
        elif fault == "partition":
            rng.choice([peer for peer in self.peers if peer.is_alive] or self.peers).partition(
                rng.choice((0, 2, 12, 20))
            )
        elif fault == "kill client":
            rng.choice(self.programs).client.kill()
        elif fault == "kill process" and group and group.processes:
            rng.choice(list(group.processes.values())).terminate()
        elif fault in ("kill group", "drain") and group:
            group.kill() if fault == "kill group" else group.drain()
            if not group.from_butler:
                self.clock.call_later(rng.random() * 3, self._add_static_group, group.tags)

    def _restart_scheduler(self):
        self.server = Server(self)

    def run(self):
        self.clock.run_for(FAULT_SECONDS)
        self.has_faults = False
        self._run_until(lambda: all(program.is_done for program in self.programs), "some futures never end")
        for program in self.programs:
            program.drop_all_handles()
        self._run_until(self._has_no_objects, "the scheduler keeps tasks or objects that nothing refers to")
        if not self.faults and not any(program.has_cancelled for program in self.programs):
            self._run_until(lambda: not self.store.objects, "objects are left in the store")
        self._run_until(self._has_no_butler_groups, "a group is never released")
        for program in self.programs:
            program.client.kill()
        if self.store.objects:
            self.clock.run_for(RECONNECT_SECONDS + 2)
            self.server.list_keys()
            self.clock.run_for(1)
        assert not self.store.objects, "objects are left in the store after a sweep"
        check_invariants(self.server.core)

    def _run_until(self, condition, expected_error):
        deadline = self.clock.now + CONVERGENCE_SECONDS
        while not (self.server and condition()):
            assert self.clock.now < deadline, f"{expected_error}, after the faults {self.faults}"
            self.clock.run_for(1)

    def _has_no_objects(self):
        self.clock.run_for(0.2)
        for peer in self.peers:
            getattr(peer, "flush_soon", lambda: None)()
        return not self.server.core.objects.records

    def _has_no_butler_groups(self):
        butler_groups = self.butler.groups.values() if self.butler else ()
        if "restart" in self.faults:
            # A group that ended while there was no scheduler is left to its Butler.
            return not any(group is None or group.is_alive for group in butler_groups)
        return not butler_groups
