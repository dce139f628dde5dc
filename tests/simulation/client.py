"""A simulated client: the real state machine, driven by a random program whose correct results are known."""

from itertools import count

from msgspec import Struct, msgpack

from scaler.client.core.outbox import create_submit
from scaler.client.core.records import ObjectPin, Scope, Submission, TaskTemplate, needs_pin
from scaler.client.core.state_machine import ClientStateMachine
from scaler.protocol import messages
from scaler.protocol.values import SEQUENCE_BITS, Call, TaskOptions, Value
from tests.simulation.peer import Peer


class TaskSpec(Struct, array_like=True):
    """A task's arguments. Its result is `number` plus the values of its inputs and children."""

    number: int
    seconds: float
    behavior: str = "returns"  # or "raises", "crashes", "returns large", "returns its children"
    tags: tuple[str, ...] = ()
    inputs: tuple[int, ...] = ()
    children: tuple[TaskSpec, ...] = ()

    def compute_total(self):
        """Return the sum of `number` over this task and its descendants."""
        return self.number + sum(child.compute_total() for child in self.children)


class FakeFuture:
    def __init__(self, id, _scope=None):
        self.id = id
        self.value = self.pin = None

    def resolve(self, id, value, pin):
        assert self.value is None, "a future was resolved twice"
        self.value, self.pin = value, pin

    def list_reachable(self):
        """Return this future and every future that its value refers to, recursively."""
        inner_futures = self.pin.inner_handles if self.pin else ()
        return [self, *(future for inner in inner_futures for future in inner.list_reachable())]


class Client(Peer):
    message_types = messages.ToClient

    def __init__(self, world, nested=False):
        super().__init__(world)
        self.state = None  # until the first `Welcome`
        self.scope = Scope()
        self.on_change = lambda: None
        self._is_nested = nested
        self._is_flush_scheduled = False

    def create_hello(self):
        return messages.ClientHello(self.origin, self._is_nested, self.number)

    def on_registered(self):
        if self.state:
            self.state.on_reconnected()
        else:
            self.state = ClientStateMachine(self.number, FakeFuture, lambda _: None)
            self._ids = count((self.number << SEQUENCE_BITS) + 1)
            self._function = self.store_object(0)
        self.schedule_flush()
        self.on_change()

    def on_message(self, message):
        self.state.on_message(message)
        self.schedule_flush()
        self.on_change()

    def store_object(self, content, *, large=False, inner_handles=(), is_argument=False):
        """Return a handle for `content`, which refers to `inner_handles`. If `large`, it goes through the store."""
        data = msgpack.encode(content)
        inner_ids = tuple(handle.id for handle in inner_handles)
        value = Value(self.world.store.put(self.number, data) if large else data, references=inner_ids)
        handle = FakeFuture(next(self._ids))
        handle.resolve(handle.id, value, ObjectPin(value, inner_handles, self.scope) if needs_pin(value) else None)
        if handle.pin:
            self.state.add_object(handle.id, handle.pin, is_argument)
        return handle

    def submit(self, spec, inputs=(), *, parent=None, priority=0, timeout=0, large=False):
        """Submit the task `spec` with `inputs`, and return its future. If `large`, its arguments are stored."""
        spec.inputs = tuple(handle.id for handle in inputs)
        dependencies = (
            [self.store_object(spec, large=True, inner_handles=inputs, is_argument=True)] if large else list(inputs)
        )
        future = FakeFuture(next(self._ids))
        arguments = dependencies[0].id if large else msgpack.encode(spec)
        call = Call(future.id, self._function.id, arguments, tuple(handle.id for handle in dependencies), timeout)
        template = TaskTemplate(
            f"takes {spec.seconds:.0e}", TaskOptions("python", spec.tags, priority=priority), parent
        )
        submission = Submission(future, self.scope, template, [call], [self._function, *dependencies])
        # Like a session, bypass the outbox when it is empty. Deferred drops may be overtaken.
        is_direct = self.is_registered and not large and not self.state.outbox.messages and self.state.is_within_quota()
        if is_direct:
            self.endpoint.send([create_submit(submission, submission.calls, set())])
        self.state.submit(submission, is_sent=is_direct)
        self.schedule_flush()
        return future

    def request_sync(self, callback):
        self.state.requests.request_sync(next(self._ids), callback)
        self.schedule_flush()

    def schedule_flush(self):
        if not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            self.clock.call_later(self.clock.sample_latency() * self.clock.random.choice((0.1, 1)), self._flush)

    def _flush(self):
        self._is_flush_scheduled = False
        if self.is_alive and self.state:
            outgoing = self.state.take_messages()
            discarded_objects, _ = self.state.pins.take_garbage()
            self.world.store.delete(stored.key for stored in discarded_objects)
            if self.is_registered:
                self.endpoint.send(outgoing)
