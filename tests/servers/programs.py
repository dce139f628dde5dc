"""Locates the programs that the install scripts provide."""

import os
import shutil
from pathlib import Path

INSTALL_DIRECTORY = Path(__file__).parents[2] / "build" / "servers"


def find_program(name):
    directories = [*os.get_exec_path(), "/usr/sbin", *map(str, sorted(INSTALL_DIRECTORY.glob("*/bin")))]
    if path := shutil.which(name, path=os.pathsep.join(directories)):
        return path
    raise RuntimeError(f"{name} is not installed: run the scripts tests/servers/install-*.sh")
