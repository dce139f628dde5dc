"""The engines that can be benchmarked, and the installation of their virtual environments."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks.workload import SharedCluster

PROJECT_DIRECTORY = Path(__file__).resolve().parent.parent
BUILD_DIRECTORY = PROJECT_DIRECTORY / "build"
MANIFEST_FILENAME = "installed.txt"

# The workloads import these, so the peers' environments get the same versions as the project's.
WORKLOAD_PACKAGES = ("numpy", "psutil")


@dataclass(frozen=True)
class Engine:
    """One column of a report: a task engine, and the environment that it runs in."""

    name: str
    title: str
    adapter: str
    """The engine's `Adapter` subclass, as `module:class`."""
    pins: tuple[str, ...] = ()
    """Pinned requirements for a separate virtual environment. If empty, the project's environment is used."""
    extra_arguments: tuple[str, ...] = ()
    """Appended to the command line of the suite's script."""
    python_version: str | None = None
    """The Python minor version of the separate environment, if the engine does not support the project's."""

    @property
    def is_peer(self) -> bool:
        return not self.name.startswith("scaler")


SCALER = Engine("scaler", "Scaler", "benchmarks.adapters.scaler:ScalerAdapter")

SCALER_WITH_EXTERNAL_STORES = tuple(
    Engine(f"scaler-{store_name}", f"Scaler, {store_name}", SCALER.adapter, extra_arguments=(store_name,))
    for store_name in ("file", "redis", "memcached", "s3")
)

ENGINES = {
    engine.name: engine
    for engine in (
        SCALER,
        *SCALER_WITH_EXTERNAL_STORES,
        Engine("ray", "Ray", "benchmarks.adapters.ray:RayAdapter", ("ray==2.61.0",), python_version="3.14"),
        Engine("dask", "Dask", "benchmarks.adapters.dask:DaskAdapter", ("distributed==2027.1.0",)),
        Engine("process-pool", "ProcessPoolExecutor", "benchmarks.adapters.pools:ProcessPoolAdapter"),
        Engine("loky", "loky", "benchmarks.adapters.pools:LokyAdapter"),
        # Separate from "dask", whose startup time and memory grow if pandas and PyArrow are importable.
        Engine(
            "dask-collections",
            "Dask's cluster",
            "benchmarks.adapters.dask:DaskAdapter",
            ("distributed==2027.1.0", "pandas==3.1.2", "pyarrow==27.0.0"),
        ),
        Engine(
            "parsl", "Parsl", "benchmarks.adapters.parsl:ParslAdapter", ("parsl==2026.12.14",), python_version="3.14"
        ),
        Engine(
            "opengris", "OpenGRIS Scaler", "benchmarks.adapters.opengris:OpenGrisAdapter", ("opengris-scaler==2.9.0",)
        ),
        Engine(  # separate from "opengris" for the same reason
            "opengris-parfun",
            "OpenGRIS Scaler",
            "benchmarks.adapters.opengris:OpenGrisAdapter",
            ("opengris-scaler==2.9.0", "opengris-parfun==7.4.0", "pandas==3.1.2"),
        ),
    )
}


def ensure_environment(engine: Engine) -> Path:
    """Return the interpreter of `engine`'s environment. Create the environment if it is missing or outdated."""
    if not engine.pins:
        return Path(sys.executable)
    directory = BUILD_DIRECTORY / "peers" / engine.name
    interpreter = directory / "bin" / "python"
    requirements = [*engine.pins, *_pin_installed_versions(WORKLOAD_PACKAGES)]
    base_interpreter = _ensure_base_interpreter(engine)
    if not (interpreter.exists() and _is_installed(engine, directory, requirements)):
        subprocess.run([base_interpreter, "-m", "venv", "--clear", directory], check=True)
        _install_requirements(engine, interpreter, directory, requirements)
    return interpreter


def ensure_libraries(engine: Engine, cluster: SharedCluster | None) -> list[Path]:
    """Install `cluster.libraries` for `engine` if necessary, and return the directories to add to `PYTHONPATH`.

    They are installed outside the engine's environment, where they would increase its startup time.
    """
    if not (engine.pins and cluster and cluster.libraries):
        return []
    directory = BUILD_DIRECTORY / "peers" / "-".join([*cluster.libraries, engine.python_version or "default"])
    requirements = _pin_installed_versions([*cluster.libraries, *WORKLOAD_PACKAGES])
    if not _is_installed(engine, directory, requirements):
        shutil.rmtree(directory, ignore_errors=True)
        _install_requirements(engine, ensure_environment(engine), directory, requirements, "--target", str(directory))
    return [directory]


def _ensure_base_interpreter(engine: Engine) -> Path:
    """Return an interpreter of `engine.python_version`, which is installed from conda-forge on first use."""
    if engine.python_version is None:
        return Path(sys.executable)
    prefix = BUILD_DIRECTORY / "peers" / f"python-{engine.python_version}"
    interpreter = prefix / "bin" / "python"
    if not interpreter.exists():
        if not shutil.which("micromamba"):
            sys.exit(
                f"{engine.title} needs Python {engine.python_version}: install micromamba, or `--skip {engine.name}`."
            )
        command = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
        subprocess.run([*command, f"python={engine.python_version}"], stdout=sys.stderr, check=True)
    return interpreter


def _pin_installed_versions(packages: Sequence[str]) -> list[str]:
    return [f"{package}=={version(package)}" for package in packages]


def _format_manifest(engine: Engine, requirements: Sequence[str]) -> str:
    return "\n".join([engine.python_version or sys.version, *requirements])


def _is_installed(engine: Engine, directory: Path, requirements: Sequence[str]) -> bool:
    manifest_path = directory / MANIFEST_FILENAME
    return manifest_path.exists() and manifest_path.read_text() == _format_manifest(engine, requirements)


def _install_requirements(
    engine: Engine, interpreter: Path, directory: Path, requirements: Sequence[str], *pip_options: str
) -> None:
    print(f"Installing {requirements[0]} in {directory}", file=sys.stderr)
    subprocess.run(
        [interpreter, "-m", "pip", "install", "--quiet", *pip_options, *requirements], stdout=sys.stderr, check=True
    )
    # Written last, so that an interrupted installation is repeated.
    (directory / MANIFEST_FILENAME).write_text(_format_manifest(engine, requirements))
