"""What a daemon holds on to: memory, children and open files."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from benchmarks.soak.events import CHILD_KINDS, kind_of
from tests.support.daemon import Daemon

_GROWTH_LIMIT_MB = 5
_MOST_CHILDREN = dict.fromkeys(CHILD_KINDS, 1) | {"tokenizer": 6}
"""One chat model is loaded, and each of the two has up to three tokenizers."""
_FILES_PER_CHILD = 2  # its socket and its standard error


@dataclass
class MemoryGrowth:
    """The resident sizes of the HTTP process and of the main model's worker, round by round."""

    daemon: Daemon
    http_mb: list[float] = field(default_factory=list)
    worker_mb: list[float] = field(default_factory=list)
    """Of the newest worker only."""
    worker_pid: int | None = None

    def sample(self) -> None:
        self.http_mb.append(_resident_mb(self.daemon.process.pid))
        if (pid := self.daemon.status()["worker_pid"]) != self.worker_pid:
            self.worker_pid, self.worker_mb = pid, []
        with suppress(psutil.NoSuchProcess):
            self.worker_mb += [_resident_mb(pid)] if pid else []

    @property
    def growth_mb(self) -> tuple[float, float]:
        """The HTTP process's over the second half, and the last worker's after a fifth of its life."""
        http, worker = self.http_mb, self.worker_mb
        return http[-1] - http[len(http) // 2], worker[-1] - worker[len(worker) // 5]


def _resident_mb(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 1e6


def own_files(daemon: Daemon) -> int:
    """Count the daemon's open files, leaving out its connections to clients and children."""
    process = psutil.Process(daemon.process.pid)
    clients = sum(each.status != psutil.CONN_LISTEN for each in process.net_connections("tcp"))
    return process.num_fds() - clients - _FILES_PER_CHILD * len(process.children())


def find_leaks(daemon: Daemon, memory: MemoryGrowth, usual_files: int) -> list[str]:
    """What an idle daemon holds that it should not. `usual_files` is `own_files` of an undisturbed one."""
    status = daemon.status()
    children = Counter(map(kind_of, psutil.Process(daemon.process.pid).children()))
    extra_files = own_files(daemon) - usual_files
    leaks = {
        "cells still held": any(each["pool"] and each["pool"]["active_tokens"] for each in status["models"]),
        "memory grew": max(memory.growth_mb) > _GROWTH_LIMIT_MB,
        f"{extra_files} more files open than usual": extra_files > 0,
        **{
            f"{n} children of kind {kind}": n > _MOST_CHILDREN.get(kind or "", 0)
            for kind, n in children.items()
        },
    }
    return [leak for leak, found in leaks.items() if found]
