from scaler.protocol.messages import AcquireLock, CloseSession, LockAcquired, ReleaseLock


def get_grants(cluster, client):
    return [message.request_id for message in cluster.received[client] if type(message) is LockAcquired]


def test_lock_is_granted_in_request_order_and_skips_withdrawn_requests(cluster):
    cluster.advance_time(5)
    client = cluster.client
    cluster.send_messages(
        client, *(AcquireLock("file", request_id) for request_id in (1, 2, 3)), AcquireLock("other", 4)
    )
    assert get_grants(cluster, client) == [1, 4]
    cluster.send_messages(client, ReleaseLock("file", 2), ReleaseLock("file", 1))
    assert get_grants(cluster, client) == [1, 4, 3]


def test_lock_is_released_when_its_session_ends_but_not_when_it_disconnects(cluster):
    cluster.advance_time(5)
    holder, second = cluster.add_client(), cluster.add_client()
    for client in (holder, second, cluster.client):
        cluster.send_messages(client, AcquireLock("file", 1))
    cluster.disconnect(holder, has_died=False)
    assert get_grants(cluster, second) == []
    cluster.disconnect(holder, has_died=True)
    assert get_grants(cluster, second) == [1]
    cluster.send_messages(second, CloseSession())
    assert get_grants(cluster, cluster.client) == [1]


def test_holder_from_before_a_restart_keeps_its_lock(cluster):
    holder = cluster.add_client()
    cluster.send_messages(cluster.client, AcquireLock("file", 1))
    cluster.send_messages(holder, AcquireLock("file", 7, is_held=True))
    cluster.advance_time(5)
    assert get_grants(cluster, cluster.client) == []
    cluster.send_messages(holder, ReleaseLock("file", 7))
    assert get_grants(cluster, cluster.client) == [1]


def test_duplicate_request_resends_the_grant(cluster):
    cluster.advance_time(5)
    cluster.send_messages(cluster.client, AcquireLock("file", 1), AcquireLock("file", 1))
    assert get_grants(cluster, cluster.client) == [1, 1]
