"""IPython sessions."""

import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell

VARIANTS = "module/callable", "module/nested"


@contextmanager
def open_notebook(call):
    """Yield a function that runs a cell and returns its value. `call` is one of the notebook's globals."""
    os.environ["IPYTHONDIR"] = os.path.abspath("ipython")
    shell = InteractiveShell.instance()
    shell.user_ns["call"] = call

    def run_cell(text):
        result = shell.run_cell(text, store_history=True)
        result.raise_error()
        return result.result

    yield run_cell
    shell.reset()


def case_redefined_function(call):
    with open_notebook(call) as run_cell:
        run_cell("def inner(): return 1\ndef outer(): return inner() + offset\noffset = 10")
        yield run_cell("call(outer)")
        run_cell("def inner(): return 2")
        yield run_cell("call(outer)")
        yield run_cell("offset = 20\ncall(outer)")


def case_redefined_class(call):
    with open_notebook(call) as run_cell:
        yield run_cell("class Model:\n def predict(self): return 1\nold = Model()\ncall(old.predict)")
        run_cell("class Model:\n def predict(self): return 2")
        yield run_cell("call(lambda new: (old.predict(), new.predict(), isinstance(old, Model)), Model())")
        yield run_cell("type(call(Model)) is Model, type(call(lambda: old)) is type(old)")


def case_output_history(call):
    with open_notebook(call) as run_cell:
        run_cell("41")
        return run_cell("call(lambda: _ + 1)")


def case_run_magic(call):
    with open_notebook(call) as run_cell:
        for version in 1, 2:
            Path("job.py").write_text(f"RATE = {version}\nclass Job:\n def get_rate(self): return RATE")
            run_cell("%run job.py")
            yield run_cell("RATE = 9\ncall(Job().get_rate), call(lambda: RATE), type(call(Job)) is Job")


def case_autoreload(call):
    sys.dont_write_bytecode = True
    text = "RATE = {0}\ndef get_rate(): return RATE, {0}\nclass Model:\n def predict(self): return {0}\n"
    path = Path("library.py")
    path.write_text(text.format(1))
    with open_notebook(call) as run_cell:
        run_cell("%load_ext autoreload\n%autoreload 2")
        run_cell("from library import Model, get_rate\nmodel = Model()\ndef run(): return get_rate(), model.predict()")
        yield run_cell("call(run)")
        for version, new_text in enumerate([text.format(2), text.format(2).replace("return 2", "return 3")], 1):
            path.write_text(new_text)
            os.utime(path, (time.time() + version,) * 2)
            yield run_cell("call(run), call(get_rate), call(model.predict)")
