"""A real single-node Slurm on free loopback ports. Its commands need `$SLURM_CONF` set to `configuration_file`."""

import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.servers.programs import find_program
from tests.support import get_free_port, wait_until

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
ReturnToService=2
KillWait=5
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=128 RealMemory=640000 Gres=gpu:a100:2 Features=fast
PartitionName=compute Nodes=ALL Default=YES MaxTime=INFINITE State=UP
PartitionName=closed Nodes=ALL Hidden=YES State=DOWN
"""


class Slurm:
    def __enter__(self):
        if os.getuid() != 0:
            raise RuntimeError("the Slurm tests start a node daemon, which must run as root")
        with ExitStack() as self._cleanup:
            # MUNGE requires every parent directory of its socket to be world-executable, and pytest's are not.
            self.directory = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
            self.directory.chmod(0o755)
            self._configure()
            self._start_daemons()
            self._cleanup.callback(self.cancel_all)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def run_command(self, *command, check=True):
        environment = {"PATH": os.environ["PATH"], "SLURM_CONF": str(self.configuration_file)}
        return subprocess.run(command, env=environment, check=check, capture_output=True, text=True).stdout

    def list_unfinished_jobs(self):
        return self.run_command("squeue", "--noheader", "--format=%i").split()

    def cancel_all(self):
        self.run_command("scancel", "--me")
        wait_until(lambda: not self.list_unfinished_jobs(), 60)

    @contextmanager
    def simulate_outage(self):
        """Point the commands at a closed port. The running daemons do not reread the configuration file."""
        text = self.configuration_file.read_text()
        self._replace_configuration(text + f"SlurmctldPort={get_free_port()}\nMessageTimeout=1\n")
        try:
            yield
        finally:
            self._replace_configuration(text)

    def _replace_configuration(self, text):
        (self.directory / "slurm.conf.tmp").write_text(text)
        (self.directory / "slurm.conf.tmp").replace(self.configuration_file)

    def _configure(self):
        directory, host = self.directory, socket.gethostname().partition(".")[0]
        self.configuration_file = directory / "slurm.conf"
        self.configuration_file.write_text(
            CONFIGURATION.format(
                host=host, directory=directory, controller_port=get_free_port(), node_port=get_free_port()
            )
        )
        (directory / "gres.conf").write_text("Name=gpu Type=a100 File=/dev/null\nName=gpu Type=a100 File=/dev/zero\n")
        (directory / "state").mkdir()
        (directory / "spool").mkdir()
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(os.urandom(128))

    def _start_daemons(self):
        files = {"key-file": "munge.key", "socket": "munge.socket", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        self._start_daemon(
            "munged", "--foreground", *(f"--{option}={self.directory / name}" for option, name in files.items())
        )
        try:
            wait_until((self.directory / "munge.socket").exists)
            self._start_daemon("slurmctld", "-D", "-c")
            self._start_daemon("slurmd", "-D")
            wait_until(
                lambda: self.run_command("sinfo", "--noheader", "--format=%t", check=False).strip() == "idle", 60
            )
        except AssertionError:
            raise RuntimeError(f"Slurm did not start:\n{(self.directory / 'log').read_text()}") from None

    def _start_daemon(self, name, *arguments):
        with (self.directory / "log").open("ab") as log:
            daemon = subprocess.Popen(
                [find_program(name), *arguments],
                env={"SLURM_CONF": str(self.configuration_file)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._cleanup.callback(daemon.wait)
        self._cleanup.callback(daemon.kill)
