"""A worker group: the real state machine and control blocks, with fake processes on the virtual clock."""

from collections import deque

from msgspec import convert, msgpack

from scaler.protocol import messages
from scaler.protocol.process import CallBatch, Finished, Skipped
from scaler.protocol.values import Failure, FailureKind, Parent, Value, WorkerSpec
from scaler.worker.control_block import CURRENT_CALL, DEADLINE_NS, REVOKED_BELOW, ControlBlock
from scaler.worker.group import events
from scaler.worker.group.state_machine import GroupStateMachine
from tests.simulation.client import Client, TaskSpec
from tests.simulation.peer import Peer

MISESTIMATED_SECONDS = 1.49e-5  # a task with this duration has the name of a quick task, and takes a second
UNFIT_PROBABILITY = 0.02  # that a process exits by itself after a call


class Group(Peer):
    """A fake `Agent` that executes the state machine's commands and makes no decisions."""

    message_types = messages.ToGroup

    def __init__(self, world, id, tags, worker_ids, from_butler=False):
        super().__init__(world)
        self.id = id
        self.tags = tags
        self.from_butler = from_butler
        self.processes = {}  # those that are alive, by number
        self.core = GroupStateMachine(len(worker_ids))
        self._offers = [WorkerSpec(worker_id, ("python",), tags) for worker_id in worker_ids]
        self._control_blocks = {}
        self._timer = None
        self._must_store_results = self.clock.random.random() < 0.5
        self.handle_event(events.Started())

    def create_hello(self):
        hello = messages.GroupHello(self.origin, self.id, self._offers, self.from_butler, self.number)
        self.core.add_recovery_state(hello)
        return hello

    def on_registered(self):
        self.handle_event(events.SchedulerConnected(self._must_store_results))

    def _on_closed(self):
        super()._on_closed()
        self.handle_event(events.SchedulerDisconnected())

    def on_message(self, message):
        self.handle_event(message)

    def drain(self):
        self.handle_event(events.DrainRequested())

    def kill(self):
        super().kill()
        for process in list(self.processes.values()):
            process.terminate()

    def handle_event(self, event):
        incoming = [event]
        while incoming and self.is_alive:
            answers = map(self._execute_command, self.core.handle(incoming, self.clock.now))
            incoming = [answer for answer in answers if answer is not None]

    def _execute_command(self, command):
        match command:
            case events.SendToScheduler(outgoing):
                self.endpoint.send(outgoing)
            case events.SendToProcess(number, CallBatch() as work) if number in self.processes:
                self.processes[number].send_work(work)
            case events.SetTimer(delay_seconds):
                self._timer = command
                self.clock.call_later(delay_seconds, self._fire_timer, command)
            case events.SpawnProcess(number):
                self._control_blocks[number] = ControlBlock()
                self.processes[number] = Process(self, number, self._control_blocks[number])
            case events.RevokeCalls(number, below_call_number):
                self._control_blocks[number].revoke_calls(below_call_number)
            case events.ReadDeadline(number):
                return events.DeadlineRead(number, *self._control_blocks[number].read_deadline())
            case events.ReadProgress(number):
                return events.ProgressRead(number, self._control_blocks[number].read_progress())
            case events.InterruptCall(number, call_number) if number in self.processes:
                self.clock.call_later(self.clock.sample_latency(), self.processes[number].interrupt_call, call_number)
            case events.KillProcess(number) if number in self.processes:
                self.clock.call_later(self.clock.sample_latency(), self.processes[number].terminate)
            case events.FetchInputs(number, first_call):
                self.clock.call_later(
                    self.clock.sample_latency(), self.handle_event, events.InputsFetched(number, first_call)
                )
            case events.StoreResults(done):
                self.clock.call_later(self.clock.sample_latency(), self.handle_event, events.ResultsStored(done))
            case events.LeaveCluster() if self.is_registered:
                self.endpoint.send([messages.CloseSession()])
            case events.Exit():
                self.kill()
        return None

    def _fire_timer(self, command):
        if command is self._timer:
            self.handle_event(events.TimerFired())


class Process:
    """A fake worker process. It runs as a generator that yields seconds to sleep, or None to wait until woken."""

    def __init__(self, group, number, control_block):
        self.client = None
        self._group = group
        self._world = group.world
        self._clock = group.clock
        self._number = number
        self._control_block = control_block
        self._inbox = deque()
        self._steps = self._serve_batches()
        self._is_waiting = True
        self._running_call = 0
        self._last_delivery_at = 0

    def send_work(self, work):
        self._inbox.append(work)
        self._clock.call_later(self._clock.sample_latency() / 10, self._wake)

    def interrupt_call(self, call_number):
        """Terminate the process if it is running `call_number`. One call in five ignores the interrupt."""
        if self._steps and call_number == self._running_call and self._clock.random.random() < 0.8:
            self.terminate()

    def terminate(self):
        if self._group.processes.pop(self._number, None):
            self._steps = None
            if self.client:
                self.client.kill()
            self._send_event(events.ProcessExited(self._number, "was killed", self._control_block.read_progress()))

    def _send_message(self, message):
        self._send_event(events.ProcessReported(self._number, message))

    def _send_event(self, event):
        self._last_delivery_at = max(self._last_delivery_at + 1e-9, self._clock.now + self._clock.sample_latency() / 10)
        self._clock.call_later(self._last_delivery_at - self._clock.now, self._group.handle_event, event)

    def _wake(self):
        if self._is_waiting:
            self._is_waiting = False
            self._clock.call_later(0, self._resume)

    def _resume(self):
        if self._steps:
            seconds = next(self._steps)
            self._is_waiting = seconds is None
            if seconds is not None:
                self._clock.call_later(seconds, self._resume)

    def _serve_batches(self):
        control_block, is_unfit = self._control_block, False
        while not is_unfit:
            while not self._inbox:
                yield
            work, values, started_at = self._inbox.popleft(), [], self._clock.now
            control_block.reset_journal(work.first)
            for call_number, call in enumerate(work.calls, work.first):
                control_block.words[CURRENT_CALL] = call_number
                yield 1e-7
                if is_unfit or control_block.words[REVOKED_BELOW] > call_number:
                    break
                self._running_call = call_number
                values.append((yield from self._run_call(call, work)))
                self._running_call = 0
                control_block.append_to_journal(call_number, msgpack.encode(values[-1]))
                is_unfit = not self.client and self._clock.random.random() < UNFIT_PROBABILITY
            yield 1e-6
            self._send_message(Finished(work.first, values, self._clock.now - started_at))
            if len(values) < len(work.calls):
                self._send_message(Skipped(work.first + len(values), len(work.calls) - len(values)))
        yield from self._exit_process()

    def _exit_process(self):
        self._clock.call_later(0, self.terminate)
        yield 1e9

    def _run_call(self, call, work):
        store = self._world.store
        try:
            arguments = Value(call.arguments) if isinstance(call.arguments, bytes) else work.inputs[call.arguments]
            spec = convert(store.read(arguments), TaskSpec)
            total = spec.number + sum(self._sum_input(id, work.inputs) for id in spec.inputs)
        except KeyError:  # correct only if the task has been cancelled, or has finished elsewhere
            return Value(failure=Failure(FailureKind.MISSING, "an input is missing"))
        assert set(spec.tags) <= set(self._group.tags), "a task runs on a worker without its tags"
        self._world.on_task_started(spec)
        if call.timeout_seconds:
            self._control_block.words[DEADLINE_NS] = int((self._clock.now + call.timeout_seconds) * 1e9)
        yield 1 if spec.seconds == MISESTIMATED_SECONDS else spec.seconds
        self._control_block.words[DEADLINE_NS] = 0
        if spec.behavior == "crashes":
            yield from self._exit_process()
        if spec.behavior == "raises":
            return Value(failure=Failure(FailureKind.EXCEPTION, "the task is specified to raise"))
        children = []
        if spec.children:
            children = yield from self._submit_children(spec, Parent(call.id, work.owner, work.depth))
        if spec.behavior == "returns its children":
            yield from self._transfer_children(call.id, children)
            return Value(msgpack.encode(total), references=tuple(child.id for child in children))
        while not all(handle.value for child in children for handle in child.list_reachable()):
            yield
        values = [handle.value for child in children for handle in child.list_reachable()]
        if failures := [value.failure for value in values if value.failure]:
            return Value(failure=Failure(FailureKind.EXCEPTION, f"a child ended in {failures[0].kind}"))
        try:
            data = msgpack.encode(total + sum(map(store.read, values)))
        except KeyError:
            return Value(failure=Failure(FailureKind.MISSING, "a child's result is missing"))
        return Value(store.put(work.owner, data) if spec.behavior == "returns large" else data)

    def _sum_input(self, input_id, inputs):
        """Return the number that `inputs` has for `input_id`, plus those of all the inputs that it refers to."""
        value = inputs[input_id]
        return self._world.store.read(value) + sum(self._sum_input(held_id, inputs) for held_id in value.references)

    def _submit_children(self, spec, parent):
        if not self.client:
            self.client = Client(self._world, nested=True)
            self.client.on_change = self._wake
        while not self.client.state:
            yield
        return [self.client.submit(child, parent=parent) for child in spec.children]

    def _transfer_children(self, parent_id, children):
        acknowledgements = []
        self.client.state.transfer_ownership(parent_id, children)
        self.client.request_sync(lambda: acknowledgements.append(True))
        while not acknowledgements:
            yield
