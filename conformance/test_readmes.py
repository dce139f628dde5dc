"""The programs in the libraries' READMEs build and run in a separate directory."""

import re
import subprocess

from conformance.programs import ROOT
from tests.support import run_scaler

LANGUAGES = ROOT / "languages"


def read_examples(library, language):
    readme = (LANGUAGES / library / "README.md").read_text(encoding="utf-8").replace("PATH/TO", str(ROOT))
    return re.findall(rf"```{language}\n(.*?)```", readme, re.DOTALL)


def test_cpp_readme_example_runs(client, tmp_path):
    (tmp_path / "main.cpp").write_text(*read_examples("cpp", "cpp"))
    (tmp_path / "CMakeLists.txt").write_text(*read_examples("cpp", "cmake"))
    subprocess.run("cmake -B build && cmake --build build --parallel 2", shell=True, cwd=tmp_path, check=True)
    with run_scaler("worker", client.address, "--workers=1", "--command=build/my-worker", cwd=tmp_path):
        assert client.call("discount", 100, 0.25).result() == 80


def test_typescript_readme_example_runs(scheduler_address, tmp_path):
    for name, program in zip(("worker.ts", "client.ts"), read_examples("typescript", "ts"), strict=True):
        (tmp_path / name).write_text(program.replace("tcp://127.0.0.1:2345", scheduler_address))
    (tmp_path / "package.json").write_text('{"type": "module"}')
    package = LANGUAGES / "typescript"
    (tmp_path / "node_modules").mkdir()
    (tmp_path / "node_modules" / "scaler").symlink_to(package)
    (options,) = re.findall(r"npx tsc (.*)", "".join(read_examples("typescript", "sh")))
    subprocess.run([package / "node_modules" / ".bin" / "tsc", *options.split()], cwd=tmp_path, check=True)
    with run_scaler("worker", scheduler_address, "--workers=1", "--command=node worker.js", cwd=tmp_path):
        assert subprocess.check_output(["node", "client.js"], cwd=tmp_path) == b"7\n"
