"""Boots the VMs of a fake cloud: each boot script runs unmodified in its own container."""

import shutil
from pathlib import Path

from scaler.butler.backends._boot_script import LOG_FILE
from tests.butler.clouds.fake_cloud import MACHINE_HEADER
from tests.servers.podman import SEARCH_PATH

# As on a real console, system messages follow the script's output.
POWER_OFF = """\
#!/bin/sh
yes '[  OK  ] Stopped target Local File Systems.' | head -n 100 >>/dev/console
touch /machine/powered-off
"""


class GuestRunner:
    def __init__(self, cloud, podman, directory):
        self.cloud = cloud
        self.podman = podman
        self.directory = directory
        self.mounts = []  # additional mounts for every guest
        self.containers = set()
        self.powered_off = set()

    def advance(self):
        with self.cloud.lock:
            self.cloud.advance_operations()
            for name in self.containers - self.powered_off:
                if machine := self.cloud.machines.get(name):
                    has_powered_off = (self.directory / name / "powered-off").exists()
                    machine.console = (self.directory / name / "console").read_text(errors="replace")
                    if has_powered_off:
                        self.powered_off.add(name)
                        self.cloud.on_power_off(machine)
            machines = dict(self.cloud.machines)
        self.podman.remove(*self.containers - machines.keys())
        self.containers &= machines.keys()
        for name, machine in machines.items():
            if machine.state == "running" and name not in self.containers:
                self._boot_machine(machine)

    def close(self):
        self.podman.remove(*self.containers)

    def _boot_machine(self, machine):
        assert "169.254" not in machine.script, "a guest uses the host network, so it must use only loopback"
        directory = self.directory / machine.name
        (directory / "bin").mkdir(parents=True)
        (directory / "console").touch()
        (directory / "log").touch()
        for path, text in (directory / "script", machine.script), (directory / "bin/poweroff", POWER_OFF):
            path.write_bytes(text.encode())
            path.chmod(0o755)
        curl_settings = f'header = "{MACHINE_HEADER}: {machine.name}"\n'
        if self.cloud.certificate:
            shutil.copy(self.cloud.certificate, directory / "authority.pem")
            curl_settings += "cacert = /machine/authority.pem\n"
        (directory / ".curlrc").write_text(curl_settings)

        mounts = [
            f"{directory}:/machine",
            f"{directory}/console:/dev/console",
            f"{directory}/log:{LOG_FILE}",
            *self.mounts,
        ]
        # Containers mount the host's programs, so mask the host's `poweroff`. CAP_SYS_BOOT is also dropped.
        if (host_poweroff := Path("/usr/sbin/poweroff")).exists():
            mounts.append(f"{directory}/bin/poweroff:{host_poweroff.resolve()}:ro")
        self.containers.add(machine.name)
        self.podman.start(
            ["env", "-i", f"PATH=/machine/bin:{SEARCH_PATH}", "CURL_HOME=/machine", "/machine/script"],
            name=machine.name,
            mounts=mounts,
            options=["--cap-drop=SYS_BOOT"],
        )
