"""Read the RAM and CPU that this process may use, which in a container is less than the box has."""

import functools
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from homeserve.hardware.readings import Ram


def read_text(path: Path) -> str:
    """Read one of the kernel's files. One that is absent, forbidden or failing reads as empty."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_number(*paths: Path) -> int | None:
    """Read a number from the first of these files that holds one."""
    return next((int(text) for text in map(read_text, paths) if text.isdecimal()), None)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup and every one above it, under cgroup v1 or v2. The tightest of their limits holds."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(name.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _held_bytes(group: Path) -> int:
    """What a cgroup uses, leaving out its file cache, which the kernel takes back when memory is short."""
    charged = read_number(group / "memory.current", group / "memory.usage_in_bytes") or 0
    stats = dict(line.split() for line in read_text(group / "memory.stat").splitlines())
    cache = (stats.get(f"total_{name}") or stats.get(name, "0") for name in ("active_file", "inactive_file"))
    return max(0, charged - sum(map(int, cache)))


def _zfs_cache_bytes(root: Path, total_bytes: int) -> int:
    """What ZFS's cache, the ARC, gives back on demand. Linux counts it as used."""
    rows = re.findall(r"^(\w+) +\d +(\d+)$", read_text(root / "proc/spl/kstat/zfs/arcstats"), re.MULTILINE)
    stats = defaultdict(int, {name: int(value) for name, value in rows})
    if total_bytes < 0.99 * stats["memory_all_bytes"]:  # LXC shows the container's RAM, but the host's ARC
        return 0
    return max(0, stats["size"] - stats["c_min"])


def read_ram(root: Path) -> Ram:
    try:
        box, swap = psutil.virtual_memory(), psutil.swap_memory()
    except (OSError, psutil.Error):
        return Ram()
    total = box.total
    free = min(total, box.available + _zfs_cache_bytes(root, total))
    for group in _cgroups(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limit = read_number(group / name)
            if limit is not None and limit < box.total:
                total, free = min(total, limit), min(free, max(0, limit - _held_bytes(group)))
    return Ram(
        total_bytes=total,
        used_bytes=total - free,
        free_bytes=free,
        limited=total < box.total,
        swap_used_bytes=swap.used,
    )


def own_ram_bytes(children: Iterable[int]) -> int:
    """The RAM of this process and these children. Mapped files are left out, since they count as free."""
    total_kib = 0
    for pid in (os.getpid(), *children):
        sizes = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", read_text(Path(f"/proc/{pid}/status")))
        total_kib += sum(map(int, sizes))
    return total_kib * 1024


def _quota_cores(group: Path) -> float:
    quota, _, period = read_text(group / "cpu.max").partition(" ")
    if not quota:
        quota, period = read_text(group / "cpu.cfs_quota_us"), read_text(group / "cpu.cfs_period_us")
    return int(quota) / int(period) if quota.isdecimal() and period.isdecimal() else math.inf


def count_cores(root: Path) -> int:
    """Count the physical cores that this process may use. One thread too many slows all of llama.cpp's."""
    if hasattr(os, "sched_getaffinity"):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({read_text(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    return max(1, int(min([cores, *map(_quota_cores, _cgroups(root, "cpu"))])))


@functools.cache
def cpu_name(root: Path) -> str | None:
    fields = (line.partition(":") for line in read_text(root / "proc/cpuinfo").splitlines())
    return next((value.strip() for key, _, value in fields if key.strip() in ("model name", "Model")), None)


class CpuLoad:
    """Measures the CPU's load between readings. psutil's `cpu_percent` gives 0 on a thread's first call."""

    def __init__(self) -> None:
        self._busy_s, self._all_s = self._times()
        self._percent: float | None = None

    @staticmethod
    def _times() -> tuple[float, float]:
        times = psutil.cpu_times()._asdict()
        all_s = sum(spent for name, spent in times.items() if not name.startswith("guest"))
        return all_s - times["idle"] - times.get("iowait", 0), all_s

    def read_percent(self) -> float | None:
        busy_s, all_s = self._times()
        if all_s - self._all_s >= 0.2 * (os.cpu_count() or 1):  # a few clock ticks would be noise
            self._percent = round(min(100, max(0, 100 * (busy_s - self._busy_s) / (all_s - self._all_s))), 1)
            self._busy_s, self._all_s = busy_s, all_s
        return self._percent
