"""How long to wait before asking a host again, and when to give up."""

import time

from homeserve.models.errors import UnreachableError
from homeserve.models.progress import Progress
from homeserve.values.text import format_duration

RETRY_DELAYS_S = (1.0, 3.0, 8.0, 20.0, 30.0, 60.0)
"""The delays after consecutive failures. Together they outlast a router's restart."""
LONGEST_WAIT_S = 15 * 60
"""The most to wait in all. The hub's rate limits last five minutes."""
LONGEST_UNSEEN_WAIT_S = 15


class Patience:
    """Waits between retries. Without a `progress` to show it on, it refuses a long wait."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._delays_s = iter(RETRY_DELAYS_S)
        self._left_s: float = LONGEST_WAIT_S if progress else LONGEST_UNSEEN_WAIT_S

    def wait_after(self, error: UnreachableError) -> bool:
        """Sleep before the next attempt and return True, or return False to give up."""
        if (usual_s := next(self._delays_s, None)) is None:
            return False
        wait_s = usual_s if error.retry_after_s is None else error.retry_after_s
        if wait_s > self._left_s:
            return False
        self._left_s -= wait_s
        cause = "a failed request" if error.retry_after_s is None else "a rate limit"
        # Report every second, so that the user can cancel and systemd sees signs of life.
        for second in range(int(wait_s) + 1):
            if self._progress:
                self._progress(f"Waiting {format_duration(wait_s)} after {cause}", second, 0)
            time.sleep(min(1, wait_s - second))
        return True
