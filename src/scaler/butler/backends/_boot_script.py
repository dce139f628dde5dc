"""The boot script that a new VM runs as root: it runs setup and one worker group, then always shuts the VM down."""

import math
import re
from dataclasses import replace

from scaler.butler.backend import LOG_TAIL_BYTES
from scaler.butler.launch import Launch

LOG_FILE = "/var/log/scaler.log"
VIRTUALENV_DIRECTORY = "/opt/scaler"
_STATE_DIRECTORY = "/var/lib/scaler"
# Distinguishes the group's log from the console output of the kernel and the init system.
_CONSOLE_PREFIX = "scaler| "

# User text cannot terminate the here-document, because `quote` never lets it start a line.
_SCRIPT = """\
#!/bin/sh
export HOME="${{HOME:-/root}}"
{on_boot}
mkdir -p {directory}
rm -f {directory}/setup-complete {directory}/startup-complete
(umask 077; cat >{directory}/group) <<'END_OF_SCALER_GROUP'
{group_script}END_OF_SCALER_GROUP
chmod 700 {directory}/group

timeout --kill-after=10 {limit_seconds} {directory}/group </dev/null >>{log} 2>&1 &
group=$!
(
    sleep {deadline_seconds}
    if [ -e {directory}/setup-complete ]; then
        touch {directory}/startup-complete
    else
        echo 'setup did not finish within {deadline_seconds} s' >>{log}
        kill $group
    fi
) >/dev/null 2>&1 &
wait $group
status=$?
echo "the group exited with status $status" >>{log}
tail -c {tail_bytes} {log} | sed 's/^/{prefix}/' >>/dev/console

failed_during_startup() {{ [ $status -ne 0 ] && [ ! -e {directory}/startup-complete ]; }}
http_request() {{ curl --silent --show-error --fail --max-time 30 --retry 5 "$@"; }}
parse_access_token() {{ python3 -c 'import json, sys; print(json.load(sys.stdin)["access_token"])'; }}
{shutdown_script}
poweroff
"""

# cloud-init runs the script only on first boot, so a rebooted VM would otherwise stay idle indefinitely.
RUN_ON_EVERY_BOOT = (
    '[ -e /var/lib/cloud/scripts/per-boot/scaler ] || install -D -m 700 "$0" /var/lib/cloud/scripts/per-boot/scaler'
)


def build_boot_script(
    launch: Launch, *, deadline_seconds: float, limit_seconds: int | None, on_boot: str, shutdown_script: str
) -> str:
    """Return the boot script for `launch`, with timeouts of `deadline_seconds` for setup and `limit_seconds` overall.

    `on_boot` and `shutdown_script` are provider-specific shell code that runs first and last. `shutdown_script` may
    call `failed_during_startup`, `http_request` and `parse_access_token`.
    """
    return _SCRIPT.format(
        group_script=replace(launch, setup=[*launch.setup, f": >{_STATE_DIRECTORY}/setup-complete"]).script(),
        deadline_seconds=math.ceil(deadline_seconds),
        limit_seconds=limit_seconds or 0,
        on_boot=on_boot,
        shutdown_script=shutdown_script,
        directory=_STATE_DIRECTORY,
        log=LOG_FILE,
        tail_bytes=LOG_TAIL_BYTES,
        prefix=_CONSOLE_PREFIX,
    )


def extract_group_log(console: str) -> str:
    """Return the group's log tail from the VM's `console` output. It is empty until the group exits."""
    return "\n".join(re.findall(f"{re.escape(_CONSOLE_PREFIX)}([^\r\n]*)", console))
