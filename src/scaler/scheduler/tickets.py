"""Records redeemed single-use tickets as empty files, so that a restarted scheduler also rejects them."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from scaler.transport.credentials import TICKET_STUB

logger = logging.getLogger(__name__)

PRUNE_INTERVAL_SECONDS = 60.0  # a thousand groups that start together must not each list the directory


class RedeemedTickets:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._prune_at = 0.0

    def redeem_ticket(self, stub: bytes) -> bool:
        """Redeem the authenticated ticket `stub`. Return False if it has expired or was already redeemed."""
        now = time.time()
        group, deadline = TICKET_STUB.unpack(stub)
        if deadline < now:
            return False
        try:
            self._directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._directory.mkdir(mode=0o700, exist_ok=True)
            (self._directory / f"{deadline}-{group.hex()}").touch(mode=0o600, exist_ok=False)
        except OSError as error:
            if not isinstance(error, FileExistsError):
                logger.warning("refused a ticket, since it cannot be marked as used: %s", error)
            return False
        if now >= self._prune_at:
            self._prune_at = now + PRUNE_INTERVAL_SECONDS
            self._delete_expired(now)
        return True

    def _delete_expired(self, now: float) -> None:
        with suppress(OSError):
            for path in self._directory.iterdir():
                if (deadline := path.name.partition("-")[0]).isdecimal() and int(deadline) < now:
                    path.unlink(missing_ok=True)
