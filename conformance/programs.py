"""The workers and clients that `make languages` builds for the conformance suite and the benchmarks."""

import shlex
from pathlib import Path

ROOT = Path(__file__).parent.parent
CPP = ROOT / "build" / "cpp"
TYPESCRIPT = ROOT / "languages" / "typescript" / "dist" / "conformance"
FUNCTIONS_DIRECTORY = ROOT / "tests" / "languages"
FUNCTION_NAMES = "add", "echo", "fail", "sleep", "crash", "language"

COMMANDS = {
    "c++": shlex.quote(str(CPP / "conformance-worker")),
    "typescript": f"node {shlex.quote(str(TYPESCRIPT / 'worker.js'))}",
}
# For `scaler worker`, run in the directory of the Python functions.
WORKER_OPTIONS = {"python": "--functions=named_functions"} | {
    language: f"--command={command}" for language, command in COMMANDS.items()
}
