"""Modules that the program writes, edits and reloads."""

import importlib
import importlib.util
import py_compile
import sys
from pathlib import Path

from scaler.errors import ConfigurationError

VARIANTS = "script/callable", "script/future", "script/nested"
sys.dont_write_bytecode = True


def write_module(name, text):
    path = Path(*name.split(".")).with_suffix(".py")
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    importlib.invalidate_caches()
    return path


def import_text(name, text):
    write_module(name, text)
    return importlib.import_module(name)


def case_reload(call):
    text = "class Model:\n def predict(self): return {0}, RATE\nRATE = {0}"
    module = import_text("reloaded", text.format(1))
    old_model = module.Model()
    yield call(old_model.predict)
    write_module("reloaded", text.format(2))
    importlib.reload(module)
    yield call(module.Model().predict), call(old_model.predict), call(lambda: isinstance(old_model, module.Model))


def case_edit_without_reload(call):
    module = import_text("edited", "RATE = 1\ndef get_rate(): return RATE + 10")
    write_module("edited", "RATE = 2\ndef get_rate(): return RATE + 20")
    return call(module.get_rate)


def case_name_imported_before_reload(call):
    source = import_text("rates", "def get_rate(): return 1")
    user = import_text("pricing", "from rates import get_rate\ndef get_price(): return get_rate()")
    yield call(user.get_price)
    write_module("rates", "def get_rate(): return 2")
    importlib.reload(source)
    yield call(lambda: (user.get_price(), source.get_rate()))


def case_relative_import_in_function(call):
    write_module("toolkit.constants", "VALUE = 5")
    module = import_text("toolkit.api", "def get_value():\n from .constants import VALUE\n return VALUE")
    yield call(module.get_value)
    importlib.import_module("toolkit.constants").VALUE = 6
    yield call(module.get_value)


def case_module_named_by_argument(call):
    import_text("strategy", "RATE = 1").RATE = 2
    return call(lambda name: importlib.import_module(name).RATE, "strategy")


def case_module_getattr(call):
    module = import_text(
        "dynamic",
        "VALUES = {'a': 1}\ndef __getattr__(name):\n if name == 'a': return VALUES[name]\n raise AttributeError(name)",
    )
    module.VALUES["a"] = 2
    return call(lambda: module.a)


def case_module_loaded_from_path(call):
    path = write_module("plugins.extra", "RATE = 1\nclass Model:\n def predict(self): return RATE")
    spec = importlib.util.spec_from_file_location("extra", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.RATE = 2
    return call(module.Model().predict)


def case_import_reads_data_file(call):
    Path("rate.txt").write_text("4")
    text = "from pathlib import Path\nRATE = Path(__file__).with_name('rate.txt').read_text()\ndef get(): return RATE"
    return call(import_text("configured", text).get)


def case_import_falls_back_without_data_file(call):
    Path("override.txt").touch()
    text = "import os\nif os.path.exists('override.txt'):\n def get(): return 1\nelse:\n def get(): return 2"
    return call(import_text("conditional", text).get)


def case_unpicklable_global(call):
    text = "import sqlite3\nDB = sqlite3.connect(':memory:')\ndef query(): return DB.execute('select 1').fetchone()"
    return call(import_text("database", text).query)


def compile_module(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    source = path.with_suffix(".txt")
    source.write_text(f"def get_version(): return {version}")
    py_compile.compile(source, path)


def case_compiled_module_of_other_version(call):
    """The task must compute the client's answer, or else fail and name both versions."""
    path = Path("compiled.pyc").absolute()
    compile_module(path, 1)
    importlib.invalidate_caches()
    module = importlib.import_module("compiled")
    call(compile_module, path, 2)
    try:
        return call(module.get_version) == 1
    except ConfigurationError as error:
        return str(error).count("SHA-256") == 2
