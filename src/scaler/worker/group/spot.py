"""Polls a cloud's metadata service for the notice that this spot VM is about to be preempted."""

import asyncio
import logging
from urllib.parse import urlsplit

import aiohttp
import msgspec

from scaler.errors import ConfigurationError

logger = logging.getLogger(__name__)

# The address on all three clouds. `metadata.google.internal` resolves to it, but needs a working resolver.
METADATA_URL = "http://169.254.169.254"
# Compute Engine and Azure give only 30 seconds of notice.
POLL_INTERVAL_SECONDS = 1
# Azure's first response can take two minutes, while it enables the service.
_REQUEST_TIMEOUT_SECONDS = {"ec2": 5, "gce": 5, "azure": 130}


async def wait_for_spot_notice(provider: str, metadata_url: str | None = None) -> None:
    """Return when `provider` announces this VM's preemption. `metadata_url` overrides METADATA_URL."""
    url = (metadata_url or METADATA_URL).rstrip("/")
    if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname:
        raise ConfigurationError(f"--spot-notice-url must be of the form http://HOST:PORT, not {url!r}")
    has_notice = {"ec2": _has_ec2_notice, "gce": _has_gce_notice, "azure": _has_azure_notice}[provider]
    timeout = aiohttp.ClientTimeout(total=_REQUEST_TIMEOUT_SECONDS[provider])
    is_failing = False
    async with aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session:
        while True:
            try:
                if await has_notice(session, url):
                    return
                is_failing = False
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                if not is_failing:
                    logger.warning("cannot poll %s for a spot notice; retrying: %s", url, str(error) or "timed out")
                is_failing = True
            await asyncio.sleep(POLL_INTERVAL_SECONDS)


async def _has_ec2_notice(session: aiohttp.ClientSession, url: str) -> bool:
    # Requesting a token for each poll avoids handling its expiry.
    headers = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
    async with session.put(f"{url}/latest/api/token", headers=headers) as response:
        headers = {"X-aws-ec2-metadata-token": await response.text()}
    notice_url = f"{url}/latest/meta-data/spot/instance-action"
    async with session.get(notice_url, headers=headers, raise_for_status=False) as response:
        if response.status == 404:
            return False
        response.raise_for_status()
        return True


async def _has_gce_notice(session: aiohttp.ClientSession, url: str) -> bool:
    headers = {"Metadata-Flavor": "Google"}
    async with session.get(f"{url}/computeMetadata/v1/instance/preempted", headers=headers) as response:
        return (await response.text()).strip() == "TRUE"


class _AzureEvent(msgspec.Struct, rename="pascal"):
    event_type: str
    resources: list[str]


class _AzureSchedule(msgspec.Struct, rename="pascal"):
    events: list[_AzureEvent]


async def _has_azure_notice(session: aiohttp.ClientSession, url: str) -> bool:
    headers = {"Metadata": "true"}
    async with session.get(f"{url}/metadata/scheduledevents?api-version=2019-01-01", headers=headers) as response:
        events = msgspec.json.decode(await response.read(), type=_AzureSchedule).events
    vm_names = [name for event in events if event.event_type in ("Preempt", "Terminate") for name in event.resources]
    if not vm_names:
        return False
    # The schedule also lists the events of other VMs in the same scale set.
    name_url = f"{url}/metadata/instance/compute/name?api-version=2021-02-01&format=text"
    async with session.get(name_url, headers=headers) as response:
        return await response.text() in vm_names
