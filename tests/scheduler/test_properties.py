"""Seeded runs of the core under random connections, failures, cancellations and dependencies. It must converge."""

from random import Random

import pytest

from scaler.protocol import messages
from scaler.protocol.values import FailureKind, Stored, Value

TAGS = ["gpu:nvidia", "ssd", "user:albert"]
STEPS = 200


class RandomRun:
    def __init__(self, cluster, seed):
        self.cluster = cluster
        self.random = Random(seed)
        self.clients = {cluster.client: []}  # with the ids that each still holds
        self.nested_client = cluster.add_client(nested=True)
        self.children = {}
        self.keys = []

    def sample_items(self, items, max_count=2):
        return self.random.sample(items, min(len(items), self.random.randint(0, max_count)))

    def list_assignments(self):
        return [(worker, task) for worker in self.cluster.list_workers() for task in worker.assignments]

    def generate_options(self):
        choice = self.random.choice
        task_options = {"priority": choice([0, 0, 1]), "retries": choice([0, 1]), "name": choice("fg")}
        return task_options | {"tags": self.sample_items(TAGS, 1), "prefer": self.sample_items(TAGS)}

    def generate_value(self):
        if self.random.random() < 0.5:
            return Value(b"small")
        self.keys.append(f"key-{len(self.keys)}")
        return Value(Stored(self.keys[-1], 10**6))

    def submit(self):
        client, held = self.random.choice(list(self.clients.items()))
        tasks = self.random.choice([1, 1, 3, 12])
        held += self.cluster.submit_many(
            tasks, client=client, dependencies=self.sample_items(held[-10:]), **self.generate_options()
        )

    def send_object(self):
        client, held = self.random.choice(list(self.clients.items()))
        held.append(self.cluster.retain_object(self.generate_value(), client))

    def submit_children(self):
        for _, parent in self.sample_items(self.list_assignments(), 1):
            siblings = self.children.setdefault(parent, [])
            options = self.generate_options() | {
                "dependencies": self.sample_items(siblings, 1),
                "client": self.nested_client,
            }
            siblings += self.cluster.submit_many(2, parent=parent, **options)

    def finish(self):
        for worker, task in self.sample_items(self.list_assignments(), 4):
            self.cluster.finish(task, self.generate_value(), seconds=self.random.choice([1e-5, 1e-3, 1]), worker=worker)

    def fail(self):
        kinds = [FailureKind.EXCEPTION, FailureKind.TIMEOUT, FailureKind.PROCESS_DIED]
        for worker, task in self.sample_items(self.list_assignments(), 1):
            self.cluster.fail(task, self.random.choice(kinds), worker=worker)

    def return_task(self):
        for worker, task in self.sample_items(self.list_assignments(), 1):
            self.cluster.return_tasks(worker, [task])

    def cancel(self):
        for task in self.sample_items(
            [id for held in (*self.clients.values(), *self.children.values()) for id in held]
        ):
            self.cluster.cancel(task)

    def release_objects(self):
        held = self.random.choice(list(self.clients.values()))
        for id in self.sample_items([id for id in held if id in self.cluster.results], 5):
            held.remove(id)
            self.cluster.release_objects(id)

    def add_group(self):
        reserved_for = ["user:albert"] * (self.random.random() < 0.2)
        self.cluster.add_group(self.random.randint(1, 3), tags=self.sample_items(TAGS), reserved_for=reserved_for)

    def remove_group(self):
        for group in self.sample_items(list(self.cluster.groups), 1):
            if self.random.random() < 0.5:
                self.cluster.disconnect(group)
            else:
                self.cluster.send_messages(group, self.random.choice([messages.Draining(), messages.CloseSession()]))

    def replace_client(self):
        if len(self.clients) > 1:
            del self.clients[client := self.random.choice(list(self.clients))]
            self.cluster.disconnect(client)
        self.clients[self.cluster.add_client()] = []

    def advance_time(self):
        self.cluster.advance_time(self.random.choice([0.5, 3, 31]))

    def converge(self):
        """Finish every task, each parent after its children."""
        cluster = self.cluster
        cluster.add_worker(tags=TAGS)
        while list_assignments := self.list_assignments():
            finishable = [
                (worker, task)
                for worker, task in list_assignments
                if task in cluster.stopping_tasks
                or all(child in cluster.results for child in self.children.get(task, ()))
            ]
            if not finishable:  # a child may need a tag that its parent's worker lacks
                assert len(cluster.groups) < STEPS, "parents wait for children that never start"
                cluster.add_worker(tags=TAGS)
            for worker, task in finishable:
                cluster.finish(task, worker=worker)
            cluster.check_invariants()


@pytest.mark.parametrize("seed", range(30))
def test_every_task_finishes_exactly_once_and_no_state_leaks(cluster, seed):
    run = RandomRun(cluster, seed)
    weights = {
        run.submit: 6,
        run.finish: 8,
        run.submit_children: 4,
        run.fail: 2,
        run.add_group: 2,
        run.release_objects: 2,
        run.remove_group: 2,
    }
    weights |= dict.fromkeys([run.send_object, run.return_task, run.cancel, run.replace_client, run.advance_time], 1)
    for event in run.random.choices(list(weights), list(weights.values()), k=STEPS):
        event()
        cluster.check_invariants()
    run.converge()

    assert not any(function.unfinished_count for function in cluster.core.state.functions.values())
    for client in [*run.clients, run.nested_client]:
        delivered_ids = [
            id for message in cluster.received[client] if type(message) is messages.TaskResults for id in message.values
        ]
        assert len(delivered_ids) == len(set(delivered_ids))
        cluster.send_messages(client, messages.CloseSession())
    assert cluster.core.objects.records == {}
    assert sorted(cluster.deletions) == sorted(run.keys)
