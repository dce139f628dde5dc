"""Selects the cluster that a new client connects to, and starts a local one if there is none."""

import os
from functools import partial

from scaler import task_context
from scaler.protocol.messages import RECONNECT_SECONDS
from scaler.protocol.values import Profiling
from scaler.transport.address import Address
from scaler.transport.credentials import load_token
lazy from scaler.client.client_state import ClientState
lazy from scaler.client.future import ScalerFuture
lazy from scaler.client.nested import get_nested_session
lazy from scaler.client.session import Session
lazy from scaler.client.task_serializer import TaskSerializer
lazy from scaler.cluster.local_cluster import SchedulerClusterCombo
lazy from scaler.serialization.serializer import Codec

ADDRESS_VARIABLE = "SCALER_ADDRESS"


def open_client_state(
    address: str | None = None,
    timeout_seconds: float = RECONNECT_SECONDS,
    *,
    codec: Codec | None = None,
    profiling: bool = False,
    stream_output: bool = False,
    dashboard: bool | int | str = False,
) -> tuple[ClientState, SchedulerClusterCombo | None]:
    """Connect to `address`, else the enclosing task's cluster, else $SCALER_ADDRESS, else a new local cluster.

    Return the client's state, and the local cluster if one was started. `Client` documents the other parameters.
    """
    task = task_context.current
    local_cluster: SchedulerClusterCombo | None = None
    if address is None and not task and not (address := os.environ.get(ADDRESS_VARIABLE)):
        local_cluster = SchedulerClusterCombo(dashboard=dashboard)
        address = local_cluster.get_address()
    open_session = partial(_open_session, address, timeout_seconds)
    try:
        session = open_session()
    except BaseException:
        stop_cluster(local_cluster, wait=True)
        raise
    client_state = ClientState(
        TaskSerializer(session, codec, stream_output),
        open_session,
        Profiling.EXACT if profiling else Profiling.CHEAP,
        task if session.is_nested else None,
        partial(stop_cluster, local_cluster, wait=False),
    )
    return client_state, local_cluster


def _open_session(address: str | None, timeout_seconds: float) -> Session:
    """Return a session with `timeout_seconds` for `address`. A task of that cluster gets its process's session."""
    task = task_context.current
    if task and (address is None or Address.parse(address) == task.scheduler):
        return get_nested_session(task).session
    assert address is not None
    session = Session(Address.parse(address), task.token if task else load_token(), timeout_seconds, ScalerFuture)
    if task and session.welcome.cluster_id == task.cluster_id:  # the task's own cluster, under another address
        session.close()
        return get_nested_session(task).session
    return session


def stop_cluster(cluster: SchedulerClusterCombo | None, *, wait: bool) -> None:
    if cluster:
        cluster.shutdown(wait=wait)
