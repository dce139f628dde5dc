"""The HTTP client for a Butler's webhooks, used by the scheduler and by `scaler butler check`."""

from typing import NamedTuple

import aiohttp
import msgspec

from scaler.protocol.webhooks import IDEMPOTENCY_HEADER, MAX_BODY_BYTES

RESPONSE_TIMEOUT_SECONDS = 30.0  # a Butler may wait for its provider; the built-in one waits up to 5 s
CONNECT_TIMEOUT_SECONDS = 5.0
MAX_EXCERPT_BYTES = 500


class ButlerCallError(Exception):
    """A failed call. The message continues a sentence whose subject is the Butler."""

    def __init__(self, message: str, *, status: int | None = None, was_sent: bool = True) -> None:
        super().__init__(message)
        self.status = status  # None if there was no response
        self.was_sent = was_sent


class Response(NamedTuple):
    status: int
    body: bytes

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    def raise_for_status(self) -> None:
        if not self.is_success:
            raise ButlerCallError(
                f"responded with status {self.status}: {format_excerpt(self.body)}", status=self.status
            )

    def decode_json[T](self, body_type: type[T]) -> T:
        """Return the body as `body_type`. Raise ButlerCallError if it is invalid or the status is not 2xx."""
        self.raise_for_status()
        try:
            return msgspec.json.decode(self.body, type=body_type)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ButlerCallError(f"sent an invalid response: {error}", status=self.status) from None


class WebhookSession:
    """Sends requests with the bearer `credential`. It must be created on a running event loop."""

    def __init__(self, credential: str) -> None:
        self._credential = credential
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=RESPONSE_TIMEOUT_SECONDS, sock_connect=CONNECT_TIMEOUT_SECONDS),
            # A pooled connection that the Butler has closed would look like a lost response.
            connector=aiohttp.TCPConnector(force_close=True),
        )

    async def send_request(
        self, url: str, body: bytes | None = None, *, idempotency_key: str = "", is_authorized: bool = True
    ) -> Response:
        """POST the JSON `body` to `url`, or GET `url` if it is None. Raise ButlerCallError without a full response.

        The request has an `idempotency_key` header if one is given, and the credential if `is_authorized`.
        """
        method, headers = ("GET", {}) if body is None else ("POST", {"Content-Type": "application/json"})
        if is_authorized:
            headers["Authorization"] = f"Bearer {self._credential}"
        if idempotency_key:
            headers[IDEMPOTENCY_HEADER] = idempotency_key
        content = bytearray()
        try:
            async with self._session.request(
                method, url, data=body, headers=headers, allow_redirects=False
            ) as response:
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > MAX_BODY_BYTES:
                        raise ButlerCallError(f"sent more than {MAX_BODY_BYTES} bytes", status=response.status)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL) as error:
            raise ButlerCallError(f"cannot be reached: {error}", was_sent=False) from None
        except TimeoutError:
            raise ButlerCallError(f"did not respond within {RESPONSE_TIMEOUT_SECONDS:g} seconds") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ButlerCallError(f"did not respond with valid HTTP: {error}") from None
        return Response(response.status, bytes(content))

    async def aclose(self) -> None:
        await self._session.close()


def format_excerpt(body: bytes) -> str:
    """Return the first MAX_EXCERPT_BYTES of `body` as text, for an error message or a log."""
    return body[:MAX_EXCERPT_BYTES].decode(errors="replace") + ("..." if len(body) > MAX_EXCERPT_BYTES else "")
