from scaler.protocol.messages import RECONNECT_SECONDS
from scaler.protocol.values import Stored, Value
from scaler.scheduler.core.events import ClientTimeoutsLoaded, KeysListed

DEAD_SESSION = 999


def sweep_keys(cluster, sessions_by_key, *, is_whole_cluster=True):
    cluster.deletions.clear()
    cluster.handle(KeysListed(sessions_by_key, is_whole_cluster))
    return list(cluster.deletions)


def test_only_a_dead_clients_keys_are_swept_during_the_recovery_window(cluster):
    assert sweep_keys(cluster, {"orphan": DEAD_SESSION}) == []
    assert sweep_keys(cluster, {"orphan": DEAD_SESSION}, is_whole_cluster=False) == ["orphan"]


def test_known_keys_and_unannounced_keys_of_live_clients_are_kept(cluster):
    cluster.advance_time(RECONNECT_SECONDS + 5)
    cluster.retain_object(Value(Stored("transferred", 10_000)))
    sessions_by_key = {"transferred": DEAD_SESSION, "orphan": DEAD_SESSION, "unannounced": cluster.client}
    assert [sweep_keys(cluster, sessions_by_key) for _ in range(2)] == [["orphan"], ["orphan"]]


def test_unknown_key_of_a_nested_client_is_deleted_by_the_second_sweep(cluster):
    cluster.advance_time(RECONNECT_SECONDS + 5)
    nested = cluster.add_client(nested=True)
    assert sweep_keys(cluster, {"old": nested}) == []
    assert sweep_keys(cluster, {"old": nested, "new": nested}) == ["old"]
    assert sweep_keys(cluster, {"new": nested}) == []


def test_sweeps_after_a_restart_wait_for_a_clients_saved_timeout(cluster):
    cluster.handle(ClientTimeoutsLoaded({DEAD_SESSION: 600}))
    cluster.advance_time(600)
    assert sweep_keys(cluster, {"key": DEAD_SESSION}) == []
    cluster.advance_time(1)
    assert sweep_keys(cluster, {"key": DEAD_SESSION}) == ["key"]
