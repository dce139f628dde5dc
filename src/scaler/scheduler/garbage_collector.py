"""The scheduler's work in the store, on a thread of its own: deleting keys, renewing the lease, and sweeping."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from scaler.errors import ScalerError
from scaler.protocol.messages import RECONNECT_SECONDS
from scaler.scheduler.core.commands import DeleteKeys, ListSessionKeys, SaveClientTimeout
from scaler.scheduler.core.events import ClientTimeoutsLoaded, Event, KeysListed
from scaler.storage import Store
from scaler.storage.keys import (
    ALL_CLUSTERS_PREFIX,
    get_cluster_prefix,
    get_lease_key,
    get_session_prefix,
    parse_cluster_id,
    parse_session_number,
)

logger = logging.getLogger(__name__)

RENEW_INTERVAL_SECONDS = 10.0
# Far longer than the default client timeout, and than the clock skew between two machines.
LEASE_SECONDS = 900.0
SWEEP_INTERVAL_SECONDS = 300.0
FIRST_SWEEP_DELAY_SECONDS = RECONNECT_SECONDS + 5  # until the recovery window has closed
KEYS_PER_DELETE = 10_000
CLOSE_TIMEOUT_SECONDS = 20.0
# A client's timeout is saved as a key in the format of an object's: this, and the seconds as 8 hexadecimal digits.
TIMEOUT_KEY_MARKER = "f" * 16
MAX_SAVED_TIMEOUT_SECONDS = 2**32 - 1

type StoreCommand = DeleteKeys | ListSessionKeys | SaveClientTimeout


class GarbageCollector:
    def __init__(
        self,
        store: Store,
        cluster_id: str,
        report_event: Callable[[Event], None],
        report_crash: Callable[[BaseException], None],
        *,
        is_shared: bool,
        is_first_start: bool,
    ) -> None:
        """Collect the keys of `cluster_id`. `report_event` and `report_crash` are called on the collector's thread.

        If `is_shared`, other clusters may use `store`, so leases are kept and expired clusters are removed. Unless
        `is_first_start`, the client timeouts that earlier schedulers saved are loaded.
        """
        self._store = store
        self._cluster_id = cluster_id
        self._report_event = report_event
        self._report_crash = report_crash
        self._is_shared = is_shared
        self._is_closing = False
        self._removes_cluster = False
        self._commands: SimpleQueue[StoreCommand | None] = SimpleQueue()
        self._timeouts_seconds: dict[int, int] = {}  # by session number
        # Work stays in these until it has succeeded, so that it outlasts an outage of the store.
        self._has_loaded_timeouts = is_first_start
        self._pending_timeout_keys: set[str] = set()
        self._pending_deletions: list[str] = []
        self._pending_prefixes: set[str] = set()
        now = time.monotonic()
        self._sweep_own_at = now + FIRST_SWEEP_DELAY_SECONDS
        self._sweep_others_at = now if is_shared else math.inf
        self._renew_lease()
        self.thread = threading.Thread(target=self._run, name="scaler-garbage-collector", daemon=True)
        self.thread.start()

    def submit(self, command: StoreCommand) -> None:
        self._commands.put(command)

    def close(self, *, removes_cluster: bool) -> None:
        """Stop the thread. If `removes_cluster`, first delete all that the cluster has in a shared store."""
        self._is_closing, self._removes_cluster = True, removes_cluster
        self._commands.put(None)
        # The embedded store is reached through the scheduler's port, which no longer accepts connections.
        self.thread.join(CLOSE_TIMEOUT_SECONDS if self._is_shared else 0)
        self._store.close()

    def _run(self) -> None:
        try:
            is_open = True
            while is_open:
                self._log_store_errors(self._run_pending_work)
                is_open = self._receive_commands()
            if self._is_shared and self._removes_cluster:
                self._log_store_errors(lambda: self._remove_cluster(self._cluster_id))
        except Exception as error:
            self._report_crash(error)

    def _log_store_errors(self, operation: Callable[[], None]) -> None:
        try:
            operation()
        except ScalerError as error:
            if self._is_shared or not self._is_closing:
                logger.warning("cannot clean up in the store: %s", error)

    def _receive_commands(self) -> bool:
        """Wait for commands or until the lease is due, and add them to the pending work. Return False once closed."""
        with suppress(Empty):
            command = self._commands.get(timeout=max(0, self._renew_at - time.monotonic()))
            while command is not None:
                match command:
                    case DeleteKeys(keys):
                        self._pending_deletions += keys
                    case ListSessionKeys(session):
                        self._pending_prefixes.add(get_session_prefix(self._cluster_id, session))
                    case SaveClientTimeout(session, timeout_seconds):
                        self._set_client_timeout(session, timeout_seconds)
                command = self._commands.get_nowait()
            return False
        return True

    def _set_client_timeout(self, session: int, timeout_seconds: float | None) -> None:
        if timeout_seconds is not None:
            self._timeouts_seconds[session] = math.ceil(min(timeout_seconds, MAX_SAVED_TIMEOUT_SECONDS))
            self._pending_timeout_keys.add(self._format_timeout_key(session))
            self._renew_at = 0.0
        elif session in self._timeouts_seconds:
            self._pending_timeout_keys.discard(key := self._format_timeout_key(session))
            self._pending_deletions.append(key)
            del self._timeouts_seconds[session]

    def _format_timeout_key(self, session: int) -> str:
        return (
            f"{get_session_prefix(self._cluster_id, session)}{TIMEOUT_KEY_MARKER}{self._timeouts_seconds[session]:08x}"
        )

    def _load_client_timeouts(self) -> None:
        timeouts_seconds: dict[int, float] = {}
        for key in self._store.list(get_cluster_prefix(self._cluster_id)):
            suffix = key.rpartition(".")[2]
            if (
                suffix.startswith(TIMEOUT_KEY_MARKER)
                and parse_cluster_id(key)
                and (session := parse_session_number(key))
            ):
                timeouts_seconds[session] = int(suffix.removeprefix(TIMEOUT_KEY_MARKER), 16)
        self._report_event(ClientTimeoutsLoaded(timeouts_seconds))
        self._has_loaded_timeouts = True

    def _save_client_timeouts(self) -> None:
        self._store.put_many(dict.fromkeys(self._pending_timeout_keys, b"timeout"))
        self._pending_timeout_keys.clear()

    def _run_pending_work(self) -> None:
        now = time.monotonic()
        # A full store refuses these writes, which must not hold up the deletions.
        if now >= self._renew_at:
            self._log_store_errors(self._renew_lease)
        if self._pending_timeout_keys:
            self._log_store_errors(self._save_client_timeouts)
        if not self._has_loaded_timeouts:
            self._load_client_timeouts()
        while self._pending_deletions:
            self._store.delete_many(self._pending_deletions[-KEYS_PER_DELETE:])
            del self._pending_deletions[-KEYS_PER_DELETE:]
        if now >= self._sweep_own_at:
            self._sweep_own_at = now + SWEEP_INTERVAL_SECONDS
            self._pending_prefixes.add(get_cluster_prefix(self._cluster_id))
        for prefix in list(self._pending_prefixes):
            sessions_by_key = {key: parse_session_number(key) for key in self._store.list(prefix)}
            self._report_event(KeysListed(sessions_by_key, prefix == get_cluster_prefix(self._cluster_id)))
            self._pending_prefixes.remove(prefix)
        if now >= self._sweep_others_at:
            self._sweep_others_at = now + SWEEP_INTERVAL_SECONDS
            self._remove_expired_clusters()

    def _renew_lease(self) -> None:
        self._renew_at = time.monotonic() + RENEW_INTERVAL_SECONDS
        if self._is_shared:
            self._write_lease(self._cluster_id, LEASE_SECONDS + max(self._timeouts_seconds.values(), default=0))

    def _write_lease(self, cluster_id: str, duration_seconds: float) -> None:
        self._store.put(get_lease_key(cluster_id), b"%d" % (time.time() + duration_seconds))

    def _remove_expired_clusters(self) -> None:
        other_ids = {id for key in self._store.list(ALL_CLUSTERS_PREFIX) if (id := parse_cluster_id(key))}
        other_ids.discard(self._cluster_id)
        leases = self._store.get_many([get_lease_key(id) for id in other_ids])
        for id in other_ids:
            lease = bytes(leases.get(get_lease_key(id), b""))
            if not (lease.isdigit() and len(lease) < 20):
                # The store lost it, or an object arrived after its cluster ended. Only a live cluster will renew it.
                self._write_lease(id, LEASE_SECONDS)
            elif int(lease) < time.time():
                self._remove_cluster(id)

    def _remove_cluster(self, cluster_id: str) -> None:
        self._store.delete_many(self._store.list(get_cluster_prefix(cluster_id)))
        self._store.delete(get_lease_key(cluster_id))
