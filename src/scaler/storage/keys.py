"""The key layout of a cluster. Several clusters can share a store, and object keys are never reused."""

import os
import re

ALL_CLUSTERS_PREFIX = "scaler."


def get_cluster_prefix(cluster_id: str) -> str:
    return f"{ALL_CLUSTERS_PREFIX}{cluster_id}."


def get_session_prefix(cluster_id: str, session: int) -> str:
    return f"{get_cluster_prefix(cluster_id)}{session}."


def get_lease_key(cluster_id: str) -> str:
    """Return the key of the lease of `cluster_id`. A process that can read it uses the same store as the scheduler."""
    return f"{ALL_CLUSTERS_PREFIX}leases.{cluster_id}"


def create_object_key(cluster_id: str, session: int) -> str:
    return get_session_prefix(cluster_id, session) + os.urandom(12).hex()


def parse_cluster_id(key: str) -> str | None:
    """Return the cluster id in the object or lease key `key`, or None if it is neither."""
    match = re.fullmatch(r"scaler\.(?:leases\.(\w+)|(\w+)\.\d+\.[0-9a-f]{24}(?:\.probe)?)", key)
    return match[1] or match[2] if match else None


def parse_session_number(key: str) -> int | None:
    """Return the session number in the object key `key`, or None if it has none."""
    _, _, session, *_ = *key.split("."), "", "", ""
    return int(session) if session.isdecimal() else None
