"""The adapter for the conformance suite. To add a back end, export a `Harness` as `HARNESS` in `harnesses/NAME.py`."""

import sys
from abc import ABC, abstractmethod
from contextlib import contextmanager

import pytest


class Harness(ABC):
    """Adapts one provider, real or fake, to the conformance suite. Each test gets a new instance."""

    marks = ()  # pytest marks for all of its tests, such as `servers`
    python = sys.executable  # the interpreter inside a group; the fake worker needs only the standard library
    scheduler_host = "127.0.0.1"  # an address of this host that groups can connect to
    timeout_seconds = 20
    shows_logs = True

    @classmethod
    @contextmanager
    def run_provider(cls, directory):
        """Run the server that this back end's tests share in `directory` and yield it, or call `pytest.skip`."""
        yield None

    def __init__(self, provider, directory, monkeypatch):
        """Store the shared `provider` and the test's `directory`. `monkeypatch` also affects the in-process Butler."""
        self.server = provider
        self.directory = directory
        self.monkeypatch = monkeypatch

    @abstractmethod
    def get_pool_settings(self):
        """Return the keys of a valid `[[pool]]` table, including `backend`."""

    @abstractmethod
    def list_resources(self):
        """Return the names of the running or billed resources at the provider, without using the back end."""

    @abstractmethod
    def get_exposed_text(self):
        """Return all text that the provider exposes about groups: listings, labels, scripts and decoded user data."""

    @abstractmethod
    def reject_starts(self):
        """Make starts fail. Return the pool settings to override, and a substring of the provider's error message."""

    @abstractmethod
    def simulate_outage(self):
        """Return a context manager in which listings fail."""

    def keep_starts_pending(self):
        """Keep new groups pending. Return the pool settings to override, and a substring of the provider's reason."""
        pytest.skip("this provider has no queue")

    def advance(self):  # noqa: B027
        """Advance the provider while a test waits. A fake that only stores scripts runs them here."""

    def close(self):  # noqa: B027
        """Stop the processes that `advance` started."""
