"""Machines emulated with namespaces, on one network bridge. Needs root, iproute2 and util-linux.

with Network(tmp_path) as network:      # the calling thread is on the bridge too, at `network.host`
    machine = network.add_machine("remote", shared_memory_bytes=64 * 2**20)
    with run_scheduler_command(address=f"tcp://{network.host}:2345") as address:
        machine.start_scaler("worker", address)
        with machine.partition():
            ...

A machine has its own network, /dev/shm, $TMPDIR, host name and process ids, and shares all other files. Nothing on
the bridge has an external route. Each machine exits when a pipe from this process closes, so none outlives it.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support import wait_until

SUBNET = "10.77.0"  # private to the network namespace, so several networks can coexist
CLONE_NEWNET = 0x40000000
NAMESPACES = ["--net", "--mount", "--uts", "--ipc", "--pid"]

# A machine's init process adopts its orphans, and reaps them by ignoring SIGCHLD.
BOOT_SCRIPT = """
set -e
hostname "$1"
mount -t tmpfs -o "size=$2" tmpfs /dev/shm
if [ "$3" = None ]; then mount --bind "$4" "$TMPDIR"; else mount -t tmpfs -o "size=$3" tmpfs "$TMPDIR"; fi
ip link set lo up
echo ready
exec env --ignore-signal=CHLD cat
"""


def _run_command(command):
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


def _call_libc(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}; machines need root")


class Network:
    """During the block, the calling thread and its subprocesses are in a new network namespace with the bridge."""

    host = f"{SUBNET}.1"

    def __init__(self, parent_directory):
        self._directory = Path(parent_directory, "machines")
        self.machines = []

    def __enter__(self):
        with ExitStack() as stack:
            original_namespace = stack.enter_context(open("/proc/thread-self/ns/net"))
            _call_libc("unshare", CLONE_NEWNET)
            stack.callback(_call_libc, "setns", original_namespace.fileno(), CLONE_NEWNET)
            _run_command("ip link set lo up")
            _run_command("ip link add switch up address 02:00:00:00:00:01 type bridge")  # a fixed MAC address
            _run_command(f"ip address add {self.host}/24 dev switch")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add_machine(self, name, shared_memory_bytes=2**31, disk_bytes=None):
        """Start the machine `name` with `shared_memory_bytes` of /dev/shm and `disk_bytes` of $TMPDIR, if given."""
        machine = Machine(self._directory, name, len(self.machines) + 2, shared_memory_bytes, disk_bytes)
        self.machines.append(machine)
        self._stack.callback(machine.power_off)
        machine.attach_to_bridge()
        return machine


class MachineProcess(subprocess.Popen):
    """A process on a machine. Signals are sent to the command, and not to its parent `nsenter`."""

    def get_command_process(self):
        """Return the command's `psutil.Process`, or None if it has exited."""
        with suppress(psutil.NoSuchProcess):
            wait_until(lambda: self.poll() is not None or psutil.Process(self.pid).children())
            return next(iter(psutil.Process(self.pid).children()), None) if self.poll() is None else None
        return None

    def send_signal(self, signal_number):
        with suppress(psutil.NoSuchProcess):
            if command := self.get_command_process():
                command.send_signal(signal_number)
        if signal_number in (signal.SIGCONT, signal.SIGKILL):  # `nsenter` stops when its command does
            super().send_signal(signal.SIGCONT)


class Machine:
    def __init__(self, directory, name, host_number, shared_memory_bytes, disk_bytes):
        self.name = name
        self.host = f"{SUBNET}.{host_number}"
        self._interface_name = f"port{host_number}"
        self._children = []
        self._temporary_directory = directory / "tmp"  # the same path on every machine, but a separate mount
        self._temporary_directory.mkdir(parents=True, exist_ok=True)
        (disk := directory / f"disk{host_number}").mkdir()
        unshare = ["unshare", *NAMESPACES, "--fork", "--mount-proc"]
        self._unshare_process = subprocess.Popen(
            [*unshare, "sh", "-c", BOOT_SCRIPT, "boot", name, str(shared_memory_bytes), str(disk_bytes), disk],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._build_environment(None),
        )
        assert self._unshare_process.stdout.readline() == b"ready\n", f"the machine {name} did not boot"
        (self._init_process,) = psutil.Process(self._unshare_process.pid).children()

    def attach_to_bridge(self):
        peer_options = f"peer name eth0 netns {self._init_process.pid}"
        _run_command(f"ip link add {self._interface_name} up master switch type veth {peer_options}")
        self.run("sh", "-c", f"ip address add {self.host}/24 dev eth0 && ip link set eth0 up")

    def start(self, *command, env=None, **options):
        """Start `command` on the machine, with `Popen`'s `env` and `options`. It is killed with the machine."""
        nsenter = ["nsenter", f"--target={self._init_process.pid}", *NAMESPACES, f"--wd={options.pop('cwd', '.')}"]
        self._children.append(
            MachineProcess([*nsenter, *map(str, command)], env=self._build_environment(env), **options)
        )
        return self._children[-1]

    def start_scaler(self, *arguments, **options):
        return self.start(sys.executable, "-m", "scaler", *arguments, **options)

    def run(self, *command, **options):
        """Run `command` with `Popen`'s `options`, assert that it succeeds, and return its stdout."""
        process = self.start(*command, stdout=subprocess.PIPE, text=True, **options)
        output, _ = process.communicate()
        assert process.returncode == 0, f"{command} exited with {process.returncode} on {self.name}:\n{output}"
        return output

    def run_python(self, script, *arguments, **options):
        return self.run(sys.executable, "-c", script, *arguments, **options)

    def resolve_path(self, path):
        """Return the path at which this process can access the machine's file `path`."""
        return Path(f"/proc/{self._init_process.pid}/root{path}")

    @property
    def shared_memory(self):
        return self.resolve_path("/dev/shm")

    @property
    def disk(self):
        return self.resolve_path(self._temporary_directory)

    def list_processes(self):
        """Return a `psutil.Process` for each process on the machine, except init."""
        roots = [self._init_process, *(psutil.Process(child.pid) for child in self._children if child.poll() is None)]
        return [process for root in roots for process in root.children(recursive=True)]

    @property
    def received_bytes(self):
        """The bytes that the machine has received, including packet headers."""
        return self._read_interface_counters()["tx"]["bytes"]

    @property
    def sent_bytes(self):
        return self._read_interface_counters()["rx"]["bytes"]

    def limit_bandwidth(self, bits_per_second):
        """Limit the machine's bandwidth to `bits_per_second` in each direction."""
        qdisc_options = f"root tbf rate {bits_per_second:.0f}bit burst 128kb latency 100ms"
        _run_command(f"tc qdisc replace dev {self._interface_name} {qdisc_options}")
        self.run(*f"tc qdisc replace dev eth0 {qdisc_options}".split())

    def disconnect(self):
        """Silently drop the machine's packets in both directions."""
        _run_command(f"ip link set {self._interface_name} nomaster")

    def reconnect(self):
        _run_command(f"ip link set {self._interface_name} master switch")

    @contextmanager
    def partition(self):
        self.disconnect()
        try:
            yield
        finally:
            self.reconnect()

    def power_off(self):
        """Kill all of the machine's processes. Peers see their connections close, unless it is partitioned."""
        self._unshare_process.stdin.close()
        for process in self._children:
            process.kill()
            with process:  # closes its pipes, and waits
                pass
        self._unshare_process.stdout.close()
        self._unshare_process.wait()

    def _build_environment(self, base_environment):
        return {
            **(os.environ if base_environment is None else base_environment),
            "TMPDIR": str(self._temporary_directory),
        }

    def _read_interface_counters(self):
        return json.loads(_run_command(f"ip -json -statistics link show {self._interface_name}"))[0]["stats64"]
