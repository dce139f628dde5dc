"""A long mixed workload on one cluster and client, in which memory and descriptor use must plateau: `make soak`.

One group is on the scheduler's machine. Another has its own shared memory and a forwarded port, so it uses TLS and
the node cache. A third runs the crashing tasks, because process restarts would mask a leak. Needs root.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from scaler import Client, ProcessorDiedError, TaskTimeoutError
from tests.recovery.deployment import use_temporary_credentials
from tests.recovery.relay import Relay
from tests.support import get_free_address, get_status, run_scaler, wait_until

SAMPLE_COUNT = 240
# Between the second quarter of the run and the last. The first quarter is cache warm-up.
ALLOWED_GROWTH = {"megabytes": 2.0, "files": 2, "threads": 2, "processes": 2}
OWN_SHARED_MEMORY = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]


def run_small_tasks(client, number):
    def scale(x):
        return x * number

    scale.__name__ = scale.__qualname__ = f"scale_{number}"
    assert client.map(scale, range(2000)) == [x * number for x in range(2000)]
    futures = [client.options(prefer=[f"preferred:{number}"], priority=number).submit(scale, x) for x in range(100)]
    assert [future.result() for future in futures] == [x * number for x in range(100)]
    assert sum(client.imap(abs, range(200))) == sum(range(200))


def run_graph(client, number):
    graph = {0: number} | {step: (lambda x: x + 1, step - 1) for step in range(1, 21)}
    assert client.get(graph, [20]) == {20: number + 20}


def run_large_objects(client, number):
    local, remote = client.options(tags=["local"]), client.options(tags=["remote"])
    size = 2**20 + number
    reference = client.send_object(bytes(size), shared=number % 2 == 0)
    doubled = remote.submit(lambda data: data * 2, reference)
    assert local.submit(len, doubled).result() == len(doubled.result()) == 2 * size
    assert remote.submit(len, local.submit(bytes, 5 * size)).result() == 5 * size
    assert client.map(len, [bytes(5000 + x) for x in range(20)]) == [5000 + x for x in range(20)]


def run_failing_tasks(client, number):
    failed = client.options(retries=1).submit(divmod, number, 0)
    assert isinstance(client.submit(abs, failed).exception(), ZeroDivisionError)
    for future in [client.options(tags=[f"nowhere:{number}"]).submit(abs, x) for x in range(50)]:
        assert future.cancel()


def run_nested_tasks(client, number):
    def run_parent():
        with Client() as inner:
            return sum(inner.map(abs, range(number % 10))), inner.submit(bytes, 10_000)

    total, child = client.submit(run_parent).result()
    assert (total, len(child.result())) == (sum(range(number % 10)), 10_000)


def run_crashing_tasks(client, number):
    crashing = client.options(tags=["crashing"])
    if number % 2:
        assert isinstance(crashing.options(timeout=0.05).submit(time.sleep, 60).exception(), TaskTimeoutError)
    else:
        assert isinstance(crashing.submit(os._exit, 1).exception(), ProcessorDiedError)


def run_temporary_client(client, number):
    with Client(client.address) as temporary_client:
        temporary_client.submit(len, temporary_client.send_object(bytes(100_000))).result()
        temporary_client.options(tags=["nowhere"]).submit(abs, number)


WORKLOADS = [
    run_small_tasks,
    run_graph,
    run_large_objects,
    run_failing_tasks,
    run_nested_tasks,
    run_crashing_tasks,
    run_temporary_client,
]


def start_cluster(stack):
    """Start a cluster that `stack` closes. Return its address, and its commands' processes by name."""
    address = get_free_address()
    commands = {"scheduler": stack.enter_context(run_scaler("scheduler", address))}
    wait_until(lambda: get_status(address))
    commands["local group"] = stack.enter_context(run_scaler("worker", address, "--workers=1", "--tags=local"))
    commands["crashing group"] = stack.enter_context(
        run_scaler("worker", address, "--workers=1", "--reserved-for=crashing")
    )
    worker = [sys.executable, "-m", "scaler", "worker", stack.enter_context(Relay(address)).address]
    remote = stack.enter_context(subprocess.Popen([*OWN_SHARED_MEMORY, *worker, "--workers=1", "--tags=remote"]))
    stack.callback(remote.send_signal, signal.SIGINT)
    commands["remote group"] = remote
    wait_until(lambda: get_status(address).workers == 3)
    return address, {name: psutil.Process(command.pid) for name, command in commands.items()}


def get_long_lived_processes(commands):
    """Return the long-lived processes of `commands` by name. `take_sample` only counts short-lived ones."""
    named = {"client": psutil.Process(), **commands, "store": commands["scheduler"].children()[0]}
    for name in [name for name in commands if name.endswith("group")]:
        named[f"{name}'s fork server"] = fork_server = commands[name].children()[0]
        if name != "crashing group":
            named[f"{name}'s worker"] = min(fork_server.children(), key=psutil.Process.create_time)
    return named


def take_sample(processes):
    sample = {"cluster": {"processes": len(psutil.Process().children(recursive=True))}}
    for name, process in processes.items():
        megabytes = process.memory_info().rss / 2**20
        sample[name] = {"megabytes": megabytes, "files": process.num_fds(), "threads": process.num_threads()}
    remote_shared_memory = Path(f"/proc/{processes['remote group'].pid}/root/dev/shm")
    sample["remote group's cache"] = {"files": sum(len(files) for _, _, files in os.walk(remote_shared_memory))}
    return sample


def get_cpu_seconds():
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def run_soak(seconds, cpu_share, samples_file):
    with ExitStack() as stack:
        address, commands = start_cluster(stack)
        client = stack.enter_context(Client(address))
        started, cpu_before, rounds, sample_count = time.monotonic(), get_cpu_seconds(), 0, 0
        while (elapsed := time.monotonic() - started) < seconds:
            rounds += 1
            for load in WORKLOADS:
                load(client, rounds)
            time.sleep(max(0, (get_cpu_seconds() - cpu_before) / cpu_share - (time.monotonic() - started)))
            if rounds == 1:
                processes = get_long_lived_processes(commands)
            if elapsed >= sample_count * seconds / SAMPLE_COUNT:
                sample_count += 1
                print(json.dumps(take_sample(processes)), file=samples_file, flush=True)
        client.clear()
        wait_until(lambda: get_status(address).stored_bytes == 0)
        print(f"{get_status(address).tasks.done:,} tasks in {rounds:,} rounds and {elapsed / 60:.0f} minutes")


def is_stable(samples):
    series = defaultdict(list)
    for sample in samples:
        for name, measures in sample.items():
            for measure, amount in measures.items():
                series[name, measure].append(amount)
    quarter = len(samples) // 4
    growing_names = []
    print(f"{'medians of each quarter':>74}")
    for (name, measure), amounts in series.items():
        medians = [statistics.median(amounts[index * quarter : (index + 1) * quarter]) for index in range(4)]
        is_growing = medians[3] - medians[1] > ALLOWED_GROWTH[measure]
        growing_names += [name] * is_growing
        print(f"{name:28}{measure:10}{''.join(f'{median:9.1f}' for median in medians)}{'  GROWS' * is_growing}")
    return not growing_names


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--cpu-share", type=float, default=0.1, help="of one core, for all the processes together")
    parser.add_argument("--samples", type=Path, default=Path("build/soak.jsonl"))
    options = parser.parse_args()
    options.samples.parent.mkdir(parents=True, exist_ok=True)
    with use_temporary_credentials(), options.samples.open("w") as samples_file:
        run_soak(options.minutes * 60, options.cpu_share, samples_file)
    if not is_stable([json.loads(line) for line in options.samples.read_text().splitlines()]):
        sys.exit("something has not levelled off")
    print("everything has levelled off")


if __name__ == "__main__":
    main()
