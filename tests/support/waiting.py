"""Tests wait for what must happen, never for a set time, since the machine may be busy."""

import contextlib
import time

import psutil

PATIENCE_S = 90


def wait_for(condition):
    """Gives the condition's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {PATIENCE_S} s"
        time.sleep(0.02)
    return value


def wait_until_ended(processes):
    wait_for(lambda: not any(map(_is_alive, processes)))


def _is_alive(process):
    """Nobody may be there to reap an orphan, so a zombie counts as ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
