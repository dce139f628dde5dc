"""`scaler butler check` reports each contract violation, and releases the groups that it starts."""

import asyncio
import uuid

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from scaler.butler.check import check_butler
from scaler.errors import ConfigurationError
from scaler.protocol.webhooks import MAX_BODY_BYTES
from tests.support import get_free_port


def check_faulty_butler(fault):
    """Check a fake Butler that has `fault`, and return the reported violations as text."""
    groups, results = set(), []

    async def on_request(request):
        tasks = (await request.json())["tasks"]
        if fault == "needs workers" and tasks and "workers" not in tasks[0]:
            return web.Response(status=500, text="KeyError: 'workers'")
        if fault == "rejects unknown fields" and tasks and len(tasks[0]) > 2:
            return web.Response(status=422, text="extra fields")
        if fault == "unauthorized":
            return web.Response(status=401)
        if fault in ("invalid json", "oversized"):
            return web.Response(body=b"?" * (MAX_BODY_BYTES + 1 if fault == "oversized" else 1))
        if not tasks and fault != "starts without demand":
            return web.json_response({"worker_groups": []})
        group_id = "same" if fault == "same group" else uuid.uuid4().hex
        groups.add(group_id)
        workers = {"same worker": ["w"], "no workers": [], "numeric ids": [1]}.get(fault, [uuid.uuid4().hex])
        return web.json_response({"worker_groups": [{"worker_group_id": group_id, "worker_ids": workers}]})

    async def on_release(request):
        group_ids = set((await request.json())["worker_group_ids"])
        unknown = group_ids - groups
        groups.difference_update(group_ids)
        return web.json_response({}, status=404 if unknown and fault == "rejects unknown id" else 200)

    async def run_checks():
        application = web.Application()
        application.add_routes([web.post("/request", on_request), web.post("/release", on_release)])
        async with Server(application) as server:
            await check_butler(str(server.make_url("/")), "credential", [], results.append)

    asyncio.run(run_checks())
    assert not groups
    return "\n".join(f"{result.rule}: {result.detail}" for result in results if result.verdict == "wrong")


def test_minimal_butler_passes():
    assert check_faulty_butler(None) == ""


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("starts without demand", "started a group when no task was queued"),
        ("needs workers", "required fields is served: it responded with status 500: KeyError"),
        ("rejects unknown fields", "unknown fields are accepted: it responded with status 422"),
        ("invalid json", "malformed"),
        ("oversized", "more than"),
        ("same group", "group id same was used before"),
        ("same worker", "worker id w was used before"),
        ("no workers", "has no worker ids"),
        ("numeric ids", "worker_groups[0].worker_ids[0]"),
        ("rejects unknown id", "Releasing an unknown id succeeds: it responded with status 404"),
    ],
)
def test_each_violation_is_reported(fault, message):
    assert message in check_faulty_butler(fault)


def test_wrong_token_raises_configuration_error():
    with pytest.raises(ConfigurationError, match="rejects the credential"):
        check_faulty_butler("unauthorized")


@pytest.mark.parametrize(
    ("url", "message"), [("http://127.0.0.1:{}", "cannot be reached"), ("tcp://127.0.0.1:{}", "URL")]
)
def test_unreachable_or_invalid_url_raises_configuration_error(url, message):
    with pytest.raises(ConfigurationError, match=message):
        asyncio.run(check_butler(url.format(get_free_port()), "credential", [], print))
