"""An HTTP client for the dashboard's update endpoint."""

from http.client import HTTPResponse
from urllib.request import ProxyHandler, Request, build_opener


def open_dashboard_update(base_url: str, credential: str, query: str = "") -> HTTPResponse:
    """Request `update?query` from the dashboard at `base_url`, with `credential` as bearer token and no proxy."""
    request = Request(f"{base_url}update?{query}", headers={"Authorization": f"Bearer {credential}"})
    return build_opener(ProxyHandler({})).open(request)
