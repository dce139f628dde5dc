"""A million tasks on three machines under a hundred kills, suspensions and partitions: `make chaos`. Needs root.

The head has the scheduler, the store and a group. East has a group and little shared memory. West has a group and the
client. One fault is injected per round. Every result is verified, and no machine may leak a resource.
"""

import argparse
import os
import random
import select
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from scaler.scheduler.garbage_collector import SWEEP_INTERVAL_SECONDS
from tests.recovery.chaos_client import TASKS_PER_ROUND
from tests.recovery.deployment import (
    list_object_files,
    resume_process_tree,
    suspend_process_tree,
    use_temporary_credentials,
)
from tests.servers.machines import Network
from tests.support import get_status, wait_until

TIMEOUT_SECONDS = 180  # for a round to finish after its fault ends
# One fault in ten exceeds the timeouts of both peers.
FAULT_DURATIONS_SECONDS = (0.1, 0.2, 0.3, 0.5, 0.5, 1, 1, 2, 3, 26)


class Cluster:
    def __init__(self, network, log, rng):
        self._random = rng
        self._log = log
        self.head = network.add_machine("head")
        self.machines = [
            self.head,
            network.add_machine("east", shared_memory_bytes=64 * 2**20),
            network.add_machine("west"),
        ]
        self.address = f"tcp://{self.head.host}:2345"
        self.scheduler = self._start_scheduler()
        wait_until(lambda: get_status(self.address))
        self.agents = {machine: self._start_group(machine) for machine in self.machines}
        program = [sys.executable, Path(__file__).with_name("chaos_client.py"), self.address]
        self.client = self.machines[-1].start(*program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def _start_scheduler(self):
        return self.head.start_scaler("scheduler", self.address, stderr=self._log)

    def _start_group(self, machine):
        return machine.start_scaler("worker", self.address, "--workers=2", "--reconnect-seconds=60", stderr=self._log)

    def _find_store_process(self):
        def find_process():
            with suppress(psutil.NoSuchProcess):
                return next(
                    (one for one in self.head.list_processes() if "scaler.storage.server.embedded" in one.cmdline()),
                    None,
                )

        return wait_until(find_process)

    def _wait_for_fault_duration(self):
        time.sleep(self._random.choice(FAULT_DURATIONS_SECONDS))

    def _choose_group(self):
        """Return the machine and the agent of a random group that has started its processes."""
        machine = self._random.choice(self.machines)
        wait_until(lambda: len(self.agents[machine].get_command_process().children(recursive=True)) > 1)
        return machine, self.agents[machine].get_command_process()

    def _suspend_process(self, process):
        suspend_process_tree(process)
        self._wait_for_fault_duration()
        resume_process_tree(process)
        for command in (self.scheduler, self.client, *self.agents.values()):
            command.send_signal(signal.SIGCONT)  # the `nsenter` parent stops when its child does

    def _replace_group(self, machine):
        self.agents[machine].wait(TIMEOUT_SECONDS)
        self.agents[machine] = self._start_group(machine)

    def kill_scheduler(self):
        self.scheduler.kill()
        self.scheduler.wait()
        self._wait_for_fault_duration()
        self.scheduler = self._start_scheduler()

    def kill_store(self):
        self._find_store_process().kill()

    def kill_agent(self):
        machine, _ = self._choose_group()
        self.agents[machine].kill()
        self._replace_group(machine)

    def kill_fork_server(self):
        machine, agent = self._choose_group()
        agent.children()[0].kill()
        self._replace_group(machine)

    def kill_worker_process(self):
        with suppress(psutil.NoSuchProcess):
            self._random.choice(self._choose_group()[1].children(recursive=True)[1:]).kill()

    def suspend_scheduler(self):
        self._suspend_process(self.scheduler.get_command_process())

    def suspend_store(self):
        self._suspend_process(self._find_store_process())

    def suspend_group(self):
        self._suspend_process(self._choose_group()[1])

    def suspend_client(self):
        self._suspend_process(self.client.get_command_process())

    def partition_machine(self):
        with self._random.choice(self.machines).partition():
            self._wait_for_fault_duration()

    def expect_output(self, expected_line):
        if not select.select([self.client.stdout], [], [], TIMEOUT_SECONDS)[0]:
            sys.exit(
                f"the client has not printed {expected_line!r} in {TIMEOUT_SECONDS} seconds: {get_status(self.address)}"
            )
        if self.client.stdout.readline().decode().strip() != expected_line:
            sys.exit("the client has failed")

    def stop_and_check(self):
        self.client.stdin.close()
        assert self.client.wait(TIMEOUT_SECONDS) == 0
        wait_until(lambda: get_status(self.address).objects == 0, TIMEOUT_SECONDS)
        (store_directory,) = self.head.shared_memory.glob("*-store-*")
        disk = self.head.resolve_path(os.readlink(store_directory / "disk"))
        wait_until(lambda: not list_object_files(store_directory, disk), SWEEP_INTERVAL_SECONDS + TIMEOUT_SECONDS)
        for command in (*self.agents.values(), self.scheduler):
            command.send_signal(signal.SIGINT if command is self.scheduler else signal.SIGTERM)
            assert command.wait(TIMEOUT_SECONDS) == 0, f"{command.args} has failed"
        for machine in self.machines:
            with suppress(AssertionError):
                wait_until(lambda machine=machine: not list_leaked_resources(machine))
            assert not list_leaked_resources(machine), f"left on {machine.name}: {list_leaked_resources(machine)}"


FAULTS = [
    *[Cluster.kill_scheduler, Cluster.partition_machine] * 3,
    *[Cluster.kill_agent, Cluster.kill_worker_process, Cluster.suspend_group] * 2,
    Cluster.kill_store,
    Cluster.kill_fork_server,
    Cluster.suspend_scheduler,
    Cluster.suspend_store,
    Cluster.suspend_client,
]


def list_leaked_resources(machine):
    return [*machine.list_processes(), *machine.shared_memory.iterdir(), *machine.disk.iterdir()]


def run_chaos(round_count, seed, directory):
    rng, faults, started = random.Random(seed), Counter(), time.monotonic()
    with Network(directory) as network, (directory / "log").open("a") as log:
        cluster = Cluster(network, log, rng)
        for number in range(1, round_count + 1):
            cluster.client.stdin.write(b"%d\n" % rng.getrandbits(32))
            cluster.expect_output("under way")
            time.sleep(rng.uniform(0, 0.3))
            fault = rng.choice(FAULTS)
            faults[name := fault.__name__.replace("_", " ")] += 1
            for output in (sys.stdout, log):
                print(f"{time.monotonic() - started:4.0f} s, round {number}: {name}", file=output, flush=True)
            fault(cluster)
            cluster.expect_output("correct")
        cluster.stop_and_check()
    assert "Traceback" not in (directory / "log").read_text(), f"there is a traceback in {directory / 'log'}"
    print(", ".join(f"{name} {count}" for name, count in faults.most_common()))
    print(f"{round_count * TASKS_PER_ROUND:,} tasks under {round_count} faults: all results correct, no leaks")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=random.getrandbits(32), help="chooses the faults, not their timing")
    options = parser.parse_args()
    directory = Path("build/chaos", time.strftime("%Y-%m-%d-%H%M%S")).resolve()
    directory.mkdir(parents=True)
    print(f"seed {options.seed}; the log is in {directory}")
    with use_temporary_credentials():
        run_chaos(options.rounds, options.seed, directory)


if __name__ == "__main__":
    main()
