"""How long to wait before asking a host again, and when to give up."""

import time

from homeserve.models.errors import UnreachableError
from homeserve.models.progress import Progress
from homeserve.values.text import format_duration

RETRY_DELAYS_S = (1.0, 3.0, 8.0, 20.0, 30.0, 60.0)
"""For failures in a row. Together they outlast a router's restart."""
LONGEST_WAIT_S = 15 * 60
"""The hub's rate limits last five minutes."""
LONGEST_UNSEEN_WAIT_S = 15


class Patience:
    """With no `progress` to show a wait on, a long one would look like a hang, so it is an error instead."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._delays_s = iter(RETRY_DELAYS_S)
        self._left_s: float = LONGEST_WAIT_S if progress else LONGEST_UNSEEN_WAIT_S

    def wait_after(self, error: UnreachableError) -> bool:
        """Return whether to try again."""
        if (usual_s := next(self._delays_s, None)) is None:
            return False
        wait_s = usual_s if error.retry_after_s is None else error.retry_after_s
        if wait_s > self._left_s:
            return False
        self._left_s -= wait_s
        cause = "a failed request" if error.retry_after_s is None else "a rate limit"
        # By the second, so that the owner can cancel and systemd sees signs of life.
        for second in range(int(wait_s) + 1):
            if self._progress:
                self._progress(f"Waiting {format_duration(wait_s)} after {cause}", second, 0)
            time.sleep(min(1, wait_s - second))
        return True
