"""A randomly generated client program, which verifies the result of each of its futures."""

import itertools

from scaler.protocol.values import FailureKind
from tests.simulation.client import Client, TaskSpec

TAG_SETS = [(), (), (), ("a",), ("b",), ("a", "b")]
CRASH_KINDS = {FailureKind.PROCESS_DIED, FailureKind.WORKER_DIED}


class Expectation:
    def __init__(self, total, failures=(), allowed_failures=()):
        self.total = total
        self.failures = set(failures)  # if not empty, the task must fail with one of these or of `allowed_failures`
        self.allowed_failures = set(allowed_failures)


class Program:
    def __init__(self, world):
        self.world = world
        self.random = world.clock.random
        self.client = Client(world)
        self.remaining_step_count = self.random.randint(3, 40)
        self.live_handles = []  # as (handle, expectation, the expectations of its transitive dependencies)
        self.unverified_futures = {}
        self.has_cancelled = False
        self.client.on_change = self._verify_finished_futures
        self._numbers = itertools.count(world.clock.random.getrandbits(40))
        self._schedule_step()

    @property
    def is_done(self):
        return not self.client.is_alive or (not self.remaining_step_count and not self.unverified_futures)

    def drop_all_handles(self):
        self.live_handles.clear()
        self.client.schedule_flush()

    def _schedule_step(self):
        self.world.clock.call_later(self.random.choice((0, 0, 0.001, 0.1, 1)) * self.random.random(), self._run_step)

    def _run_step(self):
        if not self.client.is_alive:
            return
        if self.client.state:
            self.remaining_step_count -= 1
            steps = [
                self._submit_task,
                self._submit_burst,
                self._send_object,
                self._cancel_random_task,
                self._release_random_handle,
            ]
            self.random.choices(steps, [10, 1, 1, 1, 3])[0]()
            self.client.schedule_flush()
            self._verify_finished_futures()
        if self.remaining_step_count:
            self._schedule_step()

    def _generate_spec(self, depth=0):
        rng = self.random
        spec = TaskSpec(next(self._numbers), rng.choice((1e-5, 1e-3, 0.1, 2)), tags=rng.choice(TAG_SETS))
        spec.behavior = rng.choice(("returns", "returns", "returns large"))
        if depth < 3 and rng.random() < 0.2:
            spec.children = tuple(self._generate_spec(depth + 1) for _ in range(rng.randint(1, 3)))
            spec.behavior = rng.choice((spec.behavior, "returns its children"))
        return spec

    def _submit_task(self, spec=None):
        rng, timeout = self.random, 0
        sources = (
            [] if spec else rng.sample(self.live_handles, min(len(self.live_handles), rng.choice((0, 0, 1, 2, 3))))
        )
        spec = spec or self._generate_spec()
        expected = Expectation(spec.compute_total() + sum(source.total for _, source, _ in sources))
        if not spec.children and (sample := rng.random()) < 0.06:
            if sample < 0.02:
                spec.behavior, expected.failures = "raises", {FailureKind.EXCEPTION}
            elif sample < 0.04:
                spec.behavior, expected.failures = "crashes", CRASH_KINDS  # a lost group may take the last attempt
            else:
                spec.seconds, timeout, expected.failures = 1000, 0.5, {FailureKind.TIMEOUT}
        inputs = [handle for handle, _, _ in sources]
        large = rng.random() < 0.2
        future = self.client.submit(spec, inputs, priority=rng.choice((0, 0, 1)), timeout=timeout, large=large)
        lineage = {expected, *(ancestor for _, _, ancestors in sources for ancestor in ancestors)}
        self.live_handles.append((future, expected, lineage))
        self.unverified_futures[future] = expected, lineage

    def _submit_burst(self):
        """Submit short tasks that will be prefetched, with an occasional slow one."""
        for _ in range(self.random.randint(5, 40)):
            self._submit_task(TaskSpec(next(self._numbers), self.random.choices((1e-5, 1.49e-5), (15, 1))[0]))

    def _send_object(self):
        number = next(self._numbers)
        self.live_handles.append(
            (self.client.store_object(number, large=self.random.random() < 0.5), Expectation(number), set())
        )

    def _cancel_random_task(self):
        if unfinished := [(future, expected) for future, expected, _ in self.live_handles if future.value is None]:
            future, expected = self.random.choice(unfinished)
            expected.allowed_failures.add(FailureKind.CANCELLED)
            self.has_cancelled = True
            self.client.state.cancel_tasks([future.id])

    def _release_random_handle(self):
        if self.live_handles:
            self.live_handles.pop(self.random.randrange(len(self.live_handles)))

    def _verify_finished_futures(self):
        for future in [
            future for future in self.unverified_futures if all(handle.value for handle in future.list_reachable())
        ]:
            expected, lineage = self.unverified_futures.pop(future)
            failures = set().union(*(ancestor.failures for ancestor in lineage))
            allowed_failures = set().union(
                *(ancestor.allowed_failures for ancestor in lineage),
                CRASH_KINDS if self.world.may_exhaust_attempts else (),
            )
            if actual_failures := [handle.value.failure for handle in future.list_reachable() if handle.value.failure]:
                assert actual_failures[0].kind in failures | allowed_failures, (
                    f"task {future.id:x} ended in {actual_failures[0]}"
                )
            else:
                assert not failures, f"task {future.id:x} has a result, and should have ended in one of {failures}"
                total = sum(self.world.store.read(handle.value) for handle in future.list_reachable())
                assert total == expected.total, f"task {future.id:x} has a wrong result"
