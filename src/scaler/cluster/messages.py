"""The messages between a program and the supervisor process of its local cluster."""

from scaler.preload import Preload
from scaler.protocol.messages import Message


class StartRequest(Message, kw_only=True):
    token: str
    worker_count: int
    tags: tuple[str, ...]
    storage: str | None
    protected: bool
    default_timeout_seconds: float
    search_path: list[str]
    preload: Preload | None
    dashboard_address: str | None
    log_paths: tuple[str, ...]
    log_level: str
    log_config_path: str | None


class StartResponse(Message):
    error: str = ""
    dashboard_url: str | None = None
