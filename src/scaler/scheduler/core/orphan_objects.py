"""Finds the keys in a listing of the store that no object and no session accounts for."""

from collections.abc import Mapping

from scaler.scheduler.core.object_directory import ObjectDirectory
from scaler.scheduler.core.recovery import Recovery
from scaler.scheduler.core.state import ClusterState


class OrphanFinder:
    def __init__(self, state: ClusterState, objects: ObjectDirectory, recovery: Recovery) -> None:
        self._sessions = state.sessions
        self._objects = objects
        self._recovery = recovery
        self._suspect_keys: set[str] | None = None  # None before the first sweep, and empty after the second

    def find_orphan_keys(self, sessions_by_key: Mapping[str, int | None], *, is_whole_cluster: bool) -> list[str]:
        """Return the keys of `sessions_by_key` to delete. Unless `is_whole_cluster`, all are from one dead client."""
        if is_whole_cluster and self._recovery.is_awaiting_clients:
            return []
        unknown_keys = {key: number for key, number in sessions_by_key.items() if key not in self._objects.key_counts}
        orphan_keys = [key for key, number in unknown_keys.items() if number not in self._sessions]
        return orphan_keys + self._find_leaked_keys(unknown_keys) if is_whole_cluster else orphan_keys

    def _find_leaked_keys(self, unknown_keys: Mapping[str, int | None]) -> list[str]:
        """Return those of `unknown_keys` that an earlier scheduler failed to delete for a connected nested client.

        Such a session lasts as long as its worker process. It announces its objects promptly, so a key that is unknown
        in both of the first two sweeps has leaked.
        """
        nested_numbers = {
            number for number, session in self._sessions.items() if session.is_nested and session.connection is not None
        }
        suspect_keys = {key for key, number in unknown_keys.items() if number in nested_numbers}
        previous_keys, self._suspect_keys = self._suspect_keys, suspect_keys if self._suspect_keys is None else set()
        return sorted(suspect_keys.intersection(previous_keys or ()))
