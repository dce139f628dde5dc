"""Tests that submit tasks, in each of pytest's import modes."""

from pathlib import Path
from types import SimpleNamespace

import pytest

VARIANTS = ("module/callable",)

CONFTEST = """
import pytest

class Market:
    rate = 1

@pytest.fixture
def get_rate(monkeypatch):
    monkeypatch.setattr(Market, "rate", 2)
    return lambda: Market.rate
"""
TEST_MODULE = """
import pytest

LIMIT = 1

def get_limit():
    return LIMIT

def check_positive(value):
    assert value > 0

def test_fixture(record, get_rate):
    record(get_rate)

@pytest.mark.parametrize("limit", [2, 3])
def test_monkeypatch(record, monkeypatch, limit):
    monkeypatch.setitem(globals(), "LIMIT", limit)
    record(get_limit)

def test_restored_global(record):
    record(get_limit)

def test_rewritten_assertion(record):
    with pytest.raises(AssertionError, match="assert -1 > 0"):
        record(check_positive, -1)

class TestMethods:
    def get_value(self):
        return LIMIT + 1

    def test_method(self, record):
        record(self.get_value)
"""


def run_session(call, import_mode):
    directory = Path(f"{import_mode}_tests")
    directory.mkdir()
    (directory / "conftest.py").write_text(CONFTEST)
    (directory / "test_tasks.py").write_text(TEST_MODULE)
    answers = []

    @pytest.fixture
    def record():
        return lambda *arguments: answers.append(call(*arguments))

    plugin = SimpleNamespace(__name__="recorder", record=record)
    options = [f"--import-mode={import_mode}", "--disable-plugin-autoload", "--rootdir=.", str(directory)]
    return pytest.main(options, plugins=[plugin]), answers


def case_prepend_mode(call):
    return run_session(call, "prepend")


def case_importlib_mode(call):
    return run_session(call, "importlib")
