import asyncio
from contextlib import closing

import pytest

from scaler.errors import ConfigurationError
from scaler.worker.group import spot
from tests.butler.clouds.azure import Azure
from tests.butler.clouds.ec2 import Ec2
from tests.butler.clouds.fake_cloud import Response, Server
from tests.butler.clouds.gce import Gce

CLOUDS = {"ec2": lambda _: Ec2(None), "gce": lambda _: Gce(), "azure": Azure}


@pytest.mark.parametrize("provider", CLOUDS)
@pytest.mark.parametrize("fault", [None, Response(500), Response(429)], ids=["disconnect", "error", "throttled"])
def test_only_a_notice_ends_the_wait_and_an_outage_is_logged_once(provider, fault, tmp_path, monkeypatch):
    warnings, requests = [], []
    monkeypatch.setattr(spot, "POLL_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(spot.logger, "warning", lambda *arguments: warnings.append(arguments))

    def handle_request(request):
        requests.append(request)
        cloud.has_spot_notice = len(requests) > 20
        return fault if len(requests) <= 6 else cloud.respond_as_metadata(request)

    with closing(CLOUDS[provider](tmp_path)) as cloud, closing(Server(handle_request)) as service:
        asyncio.run(spot.wait_for_spot_notice(provider, service.url))
    assert cloud.has_spot_notice
    assert len(warnings) == 1


def test_a_metadata_url_without_a_scheme_is_rejected():
    with pytest.raises(ConfigurationError, match="http://HOST:PORT"):
        asyncio.run(spot.wait_for_spot_notice("ec2", "127.0.0.1:1"))
