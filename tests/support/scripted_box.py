"""A Tuning whose daemons are scripted engines. By default they are quick, and batching is free."""

import contextlib
import os

from homeserve.config.load import load_settings
from homeserve.config.units import GIB
from homeserve.loadgen.workload import Workload
from homeserve.tuning.capacity import BoxCapacity
from homeserve.tuning.launcher import PrivateDaemon, StartError
from homeserve.tuning.objective import ReplayOptions
from homeserve.tuning.run import Tuning
from tests.support.boxes import box
from tests.support.scripted_server import URL, ScriptedServer, simulate

CONTEXT = 2048
NO_MEMORY = "llama.cpp: failed to allocate the cache."


def workload(request_class="chat", reply_tokens=6, **more):
    kind = {"class": request_class, "prompt_tokens": 40, "reply_tokens": reply_tokens}
    return Workload(**{"name": "test", "requests": [kind], **more})


class ScriptedBox:
    """`engine` may be a function of the daemon's settings. So is `fails`, which gives an error's words."""

    def __init__(self, model, profile="household", free_bytes=16 * GIB, engine=None, fails=None, **options):
        settings = load_settings(None, {"model": str(model), "profile": profile}).settings
        self.box = BoxCapacity.read(settings, box(free_gib=free_bytes / GIB))
        self.launched, self.running, self.progress = [], [], []
        self._engine, self._fails = engine or {}, fails
        options = {"workload": workload(), "context_tokens": CONTEXT, "quick": True, **options}
        self.tuning = Tuning(self.box, ReplayOptions(**options), self.progress.append, self._launch)

    @contextlib.asynccontextmanager
    async def _launch(self, settings):
        if self._fails and (words := self._fails(settings)):
            raise StartError(words)
        engine = self._engine(settings) if callable(self._engine) else self._engine
        sized = {"slots": settings.limits.slots, "context": settings.limits.context, "is_homeserve": True}
        self.launched.append(settings)
        self.running.append(ScriptedServer(**{"reply_token_s": lambda _: 0.05, **sized, **engine}))
        try:
            yield PrivateDaemon(URL, os.getpid())
        finally:
            self.running.pop()

    def do(self, coroutine):
        return simulate(lambda: self.running[-1], coroutine)

    def run(self):
        return self.do(self.tuning.run())

    def prove(self, slots, **options):
        return self.do(self.tuning.prove(self.tuning.choose(slots).limits, **options))


def loads_up_to(slots):
    return lambda settings: settings.limits.slots > slots and NO_MEMORY


def levels(result):
    return [level.concurrency for level in result.levels]


def says(result, words):
    return any(words in reason for reason in result.recommendation.reasons)


def sharing(streams):
    """An engine that gains nothing from batching."""
    return 0.01 * streams
