"""What the soak does to the daemon under traffic: kill and freeze its children, reload it, make it swap."""

import asyncio
import ctypes
import os
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import cycle, islice

import psutil

from benchmarks.soak.models import EMBEDDER, MAIN, SECOND, other_limits
from benchmarks.soak.traffic import Traffic
from tests.support.daemon import Daemon

CHILD_KINDS = ("worker", "tokenizer", "embedder", "encoder", "reader", "parser")
"""Each is the last part of the name of the module that such a child runs."""
RELOADED = (MAIN, SECOND, EMBEDDER)

_LOADED_AFTER_S = 5
"""A younger child is not frozen. It may still be loading, and a load is rightly given minutes."""
_GIVE_UP_S = 100
_PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_INTERRUPT = 17, 0x4206, 0x4207

Event = Callable[[], Awaitable[None]]


def kind_of(child: psutil.Process) -> str | None:
    """None for a child that has ended, or that has yet to start its module."""
    with suppress(psutil.NoSuchProcess, ValueError):
        words = child.cmdline()
        return words[words.index("-m") + 1].rpartition(".")[2]
    return None


@contextmanager
def _held_by_debugger(pid: int) -> Iterator[Callable[[], bool]]:
    """Stop a process so that the daemon's SIGCONT cannot resume it. Yield a check for its end."""
    ptrace = ctypes.CDLL(None).ptrace

    def has_ended() -> bool:
        try:
            changed, status = os.waitpid(pid, os.WNOHANG)  # its parent hears of its end only after this
        except ChildProcessError:
            return True
        return bool(changed) and not os.WIFSTOPPED(status)

    for request in (_PTRACE_SEIZE, _PTRACE_INTERRUPT):
        ptrace(request, pid, None, None)
    try:
        yield has_ended
    finally:
        while ptrace(_PTRACE_DETACH, pid, None, None) and not has_ended():
            time.sleep(0.005)  # it has yet to stop, or to finish dying


class Events:
    """Carries the events out, and counts those that are seen to take effect."""

    def __init__(self, daemon: Daemon, traffic: Traffic, rng: random.Random) -> None:
        self.killed: Counter[str] = Counter()
        self.replaced: Counter[str] = Counter()
        """For each kind of child, the freezes that the daemon logged as a hang."""
        self.reloaded: Counter[str] = Counter()
        """For each model, the reloads after which the daemon said that it had changed."""
        self.frozen_children = 0
        self.misses: list[str] = []
        self._daemon, self._traffic, self._rng = daemon, traffic, rng

    async def run(
        self, requests: int, frozen: Sequence[str], *, kills: int, freezes: int, reloads: int, visits: int
    ) -> None:
        """Spread the events over this many requests. Faults, reloads and swaps may overlap each other."""
        half_workers = (kind for other in cycle(CHILD_KINDS[1:]) for kind in ("worker", other))
        faults: list[Event] = [partial(self._kill, kind) for kind in islice(half_workers, kills)]
        faults += [partial(self._freeze, kind) for kind in islice(cycle(frozen), freezes)]
        self._rng.shuffle(faults)
        reloading = [partial(self._reload, model) for model in islice(cycle(RELOADED), reloads)]
        series = faults, reloading, [self._visit] * visits
        await asyncio.gather(*(self._spread(events, requests) for events in series))

    async def _spread(self, events: Sequence[Event], requests: int) -> None:
        """Run these at random moments. No request meets two, as one that keeps killing children would."""
        moments = sorted(self._rng.choices(range(requests), k=len(events)))
        for moment, event in zip(moments, events, strict=True):
            await self._traffic.wait_until_answered(moment)
            await event()
            await self._traffic.wait_for_open_requests()

    async def _kill(self, kind: str) -> None:
        """Kill one child of this kind, which may be at work, idle or still loading."""
        for _ in self._tries(f"no {kind} to kill"):
            if children := self._children(kind):
                with suppress(psutil.NoSuchProcess):
                    self._rng.choice(children).kill()
                    self.killed[kind] += 1
                    return
            await asyncio.sleep(0.05)

    async def _freeze(self, kind: str) -> None:
        """Freeze this kind until the log names a hang. A swap or a reload may end a frozen child first."""
        hang = f"The {'engine' if kind == 'worker' else kind} made no progress"
        before = self._daemon.log().count(hang)
        for _ in self._tries(f"no frozen {kind} was taken for hung"):
            await self._stop_until_ended(kind)
            await asyncio.sleep(0.5)  # for the log
            if self._daemon.log().count(hang) > before:
                self.replaced[kind] += 1
                return

    async def _stop_until_ended(self, kind: str) -> None:
        """Stop every child of this kind until the daemon has ended one. An idle one is never missed."""
        for _ in self._tries(f"no {kind} to freeze"):
            if children := self._children(kind, _LOADED_AFTER_S):
                break
            await asyncio.sleep(0.2)
        else:
            return
        self.frozen_children += len(children)
        work = (
            [asyncio.create_task(self._traffic.send_new_picture())] if kind in ("encoder", "reader") else []
        )
        with ExitStack() as stack:
            checks = [stack.enter_context(_held_by_debugger(child.pid)) for child in children]
            for _ in self._tries(f"a frozen {kind} was never replaced"):
                if any(has_ended() for has_ended in checks):
                    break
                await asyncio.sleep(0.05)
        await asyncio.gather(*work)

    async def _reload(self, model: str) -> None:
        self._daemon.write_config(other_limits(model, self.reloaded[model] + 1))
        response = await asyncio.to_thread(self._daemon.admin.post, "/reload")
        if response.is_success and response.json()["changed"] == [model]:
            self.reloaded[model] += 1
        else:
            self.misses.append(f"a reload of {model} answered {response.text}")

    async def _visit(self) -> None:
        self._traffic.visit_second_model()

    def _children(self, kind: str, least_age_s: float = 0) -> list[psutil.Process]:
        children = psutil.Process(self._daemon.process.pid).children()
        return [c for c in children if kind_of(c) == kind and time.time() - c.create_time() >= least_age_s]

    def _tries(self, miss: str) -> Iterator[None]:
        """Yield until the time is up, and then note the miss."""
        deadline_s = time.monotonic() + _GIVE_UP_S
        while time.monotonic() < deadline_s:
            yield
        self.misses.append(miss)
