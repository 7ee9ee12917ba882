"""The real coordinator, request counting and `Model`, on a virtual clock and with make-believe workers."""

import asyncio
import selectors
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from homeserve.access import Caller
from homeserve.config.settings import Settings
from homeserve.kinds.model import Model
from homeserve.kinds.request import OpenRequest
from homeserve.residency.device_turns import Demand
from homeserve.scheduler.plan import Advanced
from homeserve.serving.coordinator import Coordinator
from homeserve.serving.presets import Preset
from homeserve.serving.requests import OpenRequests
from homeserve.values.errors import unavailable
from homeserve.values.jobs import Owner, Token

ROOM = {"card": 10}
LOAD_S, UNLOAD_S, STEP_S, CHECK_S = 0.2, 0.05, 0.05, 0.3
LEAST_STAY_S, LONGEST_WAIT_S = 0.3, 1.5
_DEVICES = frozenset(ROOM)
_NO_KEYS = SimpleNamespace(check_still_valid=lambda caller: None, revoked_key_ids=set)


class _VirtualClock(selectors.SelectSelector):
    now_s = 1.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits for something else"
        self.now_s += timeout
        return []


def in_virtual_time(main):
    """Run a coroutine in an event loop whose sleeps take no time. An error in a callback fails it."""
    clock, errors = _VirtualClock(), []
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner:
        runner.get_loop().time = lambda: clock.now_s
        runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))
        try:
            return runner.run(main)
        finally:
            assert not errors


def now_s():
    return asyncio.get_running_loop().time()


class SimulatedModel(Model):
    """It has one slot, and computes one token a step. Without `warm`, an unload forgets every prompt."""

    def __init__(self, box, size, *, default, warm):
        plan = SimpleNamespace(params=SimpleNamespace(context_tokens=0, slots=1))
        sized = SimpleNamespace(
            name=f"model {len(box.created)}", kind="chat", settings=box.settings, plan=plan
        )
        sized.needs, sized.entry = {"card": size}, None if default else sized.name
        sized.info = SimpleNamespace(header=None)
        spec = SimpleNamespace(sized=sized, file=SimpleNamespace(path=Path()))
        spec.is_untouched = lambda: not self.file_replaced
        with mock.patch("homeserve.kinds.model.ModelListing"):
            super().__init__(spec)
        self.worker = SimpleNamespace(state="sleeping", failure=None, sleep=lambda: None)
        self.size, self.warm, self.file_replaced, self.closed = size, warm, False, False
        self._box, self._computed, self._task, self._held = box, {}, None, False
        self.preset = Preset(self.name, box.settings, self, default)
        box.created.append(self)

    def submit(self, request):
        self._start(request, lambda: self._computed.setdefault(request, 0))

    def wake(self):
        self.worker.state = "waking"
        present = [model for model in self._box.created if model.presence != "unloaded"]
        assert sum(model.size for model in present) <= ROOM["card"] and not self.closed
        self._task = asyncio.create_task(self._compute())

    def sleep(self):
        super().sleep()
        self._task.cancel()
        self.worker.state = "stopping"
        asyncio.get_running_loop().call_later(UNLOAD_S, setattr, self.worker, "state", "sleeping")
        for request, computed in self._computed.items():
            if request.slot is not None:
                request.pause()
            if computed and not self.warm:
                self._computed[request] = 0
                request.losses.append(len(request.reply))

    def hold(self, held):
        self._held = held

    def demands(self):
        priority = self.work.admitted if self.worker.state == "ready" else None
        return {self: None if priority is None else Demand(priority, _DEVICES)}

    async def close(self):
        self.closed = True

    open = status = None

    def _activity(self):
        return any(r.slot is not None for r in self._computed), any(r.redoing for r in self._computed)

    async def _compute(self):
        await asyncio.sleep(LOAD_S)
        while self.file_replaced and self._computed:
            self._computed.popitem()[0].end(unavailable("The file has changed.", "engine_unavailable"))
        self.worker.state = "ready"
        while True:
            await asyncio.sleep(STEP_S)
            if self._computed and not self._held:
                self._step(min(self._computed, key=self.priority_of))

    def _step(self, request):
        if request.slot is None:
            for other in self._computed:
                if other.slot is not None:
                    other.pause()
            request.start(0, self._computed[request], now_s())
        computed = self._computed[request] = self._computed[request] + 1
        tokens = [Token(0, b"")] * (computed >= request.prompt_tokens + len(request.reply))
        request.advance(Advanced(request.id, 0, "decode", 1, computed, tokens, 0, 0), now_s())
        if len(request.reply) == request.output_tokens:
            del self._computed[request]
            request.end("length")


class SimulatedBox:
    def __init__(self, sizes, *, warm=True, **settings):
        swapping = {"least_stay_s": LEAST_STAY_S, "longest_wait_s": LONGEST_WAIT_S, "return_after_s": 1}
        self.settings, self.created = Settings(swapping=swapping, **settings), []
        self.requests = OpenRequests(self.settings, _NO_KEYS, most_per_sender=64)
        self.served = [SimulatedModel(self, size, default=not n, warm=warm) for n, size in enumerate(sizes)]
        self.coordinator = Coordinator(self.settings)
        self._install(self.served[0])

    def reload(self, index, *, new_file):
        old = self.served[index]
        old.file_replaced = new_file
        self.served[index] = SimulatedModel(self, old.size, default=old.is_default, warm=old.warm)
        self._install(self.served[index])

    async def ask(self, index, request_class, prompt_tokens=1, reply_tokens=1, after_s=0, sender="home"):
        """Serve one request as the API does: tokenize it, read its reply, then check that."""
        await asyncio.sleep(after_s)
        request, model, arrived_s = OpenRequest(Owner(sender), request_class), self.served[index], now_s()
        request.prompt_tokens, request.output_tokens, request.losses = prompt_tokens, reply_tokens, []
        async with self.requests.open(request, Caller(request.owner)):
            self.requests.assign(request, model.preset)
            self.requests.join_queue(request)
            await asyncio.sleep(STEP_S)
            model.submit(request)
            while await request.read():
                request.took_s = now_s() - arrived_s
            model.drop(request)
            await asyncio.sleep(CHECK_S)
            assert not model.closed, "its tokenizer is gone"
        return request

    def _install(self, new):
        self.coordinator.configure(self.settings, ROOM, self.served)
        new.preload = new.is_default
        self.coordinator.settle()
