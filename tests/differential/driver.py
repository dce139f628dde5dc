"""Runs the cases of one program in every variant: `driver.py PROGRAM ADDRESS OUTPUT_DIRECTORY`.

Each run has its own forked process and directory, so it starts from the program's initial state, and the program's
libraries are imported only once.
"""

import ast
import gc
import importlib
import inspect
import json
import multiprocessing
import operator
import os
import sys
import traceback
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType, SimpleNamespace

from routes import call_by_route

from scaler import Client

ROUTES = "callable", "argument", "result", "future", "send_object", "nested"
VARIANTS = [
    *(f"{layout}/{route}" for layout in ("script", "module") for route in ROUTES),
    *(f"{layout}/callable" for layout in ("editable", "unimportable")),
]


def load_program(source, layout):
    """Run `source` from the working directory according to `layout`, and return its globals."""
    script = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    script.__file__ = os.path.abspath("main.py")
    sys.path.insert(0, os.getcwd())
    match layout:
        case "script":
            script_source = source
        case "module":
            Path("program.py").write_text(source)
            script_source = "import program"
        case "unimportable":  # its import needs a file that the worker lacks
            Path("program.py").write_text(f"open({script.__file__!r}).close()\n{source}")
            script_source = "import program"
        case "editable":  # a src layout that only a finder knows, as setuptools installs it
            Path("src/project").mkdir(parents=True)
            Path("src/project/__init__.py").touch()
            Path("src/project/program.py").write_text(source)
            sys.meta_path.append(SimpleNamespace(find_spec=find_editable_spec))
            script_source = "from project import program"
    Path(script.__file__).write_text(script_source)
    exec(compile(script_source, script.__file__, "exec"), vars(script))
    return vars(script if layout == "script" else script.program)


def find_editable_spec(name, path, target=None):
    return PathFinder.find_spec(name, [os.path.abspath("src")]) if name == "project" else None


def run_case(case, call):
    try:
        answer = case(call) if case.__code__.co_argcount else call(case)
        return {"answer": ", ".join(map(repr, answer if inspect.isgenerator(answer) else [answer]))}
    except Exception:
        return {"error": traceback.format_exc()}


def run_cases(source, layout, route, address, directory):
    """Write the outcome of each case to `directory`. If `route` is None, every call is local."""
    os.chdir(directory)
    cases = {name: case for name, case in load_program(source, layout).items() if name.startswith("case_")}
    if route is None:
        outcomes = {name: run_case(case, operator.call) for name, case in cases.items()}
    else:
        with Client(address) as client:
            outcomes = {name: run_case(case, partial(call_by_route, client, route)) for name, case in cases.items()}
    (directory / "outcomes.json").write_text(json.dumps(outcomes))


def run_in_fork(source, layout, route, address, output_directory):
    directory = output_directory / f"{layout}-{route or 'local'}"
    if not directory.exists():
        directory.mkdir(parents=True)
        process = multiprocessing.get_context("fork").Process(
            target=run_cases, args=(source, layout, route, address, directory)
        )
        process.start()
        process.join()
    return json.loads((directory / "outcomes.json").read_text())


def run_variants(path, address, output_directory):
    source, variants = path.read_text(), VARIANTS
    for statement in ast.parse(source).body:
        match statement:
            case ast.Import([ast.alias(name)]) | ast.ImportFrom(name) if not statement.is_lazy:
                importlib.import_module(name)
            case ast.Assign([ast.Name("VARIANTS")], value):
                variants = ast.literal_eval(value)
    gc.freeze()
    outcomes = {}
    for variant in variants:
        layout, route = variant.split("/")
        outcomes[variant] = {
            "local": run_in_fork(source, layout, None, address, output_directory),
            "task": run_in_fork(source, layout, route, address, output_directory),
        }
    (output_directory / "outcomes.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    run_variants(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
