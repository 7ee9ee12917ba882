"""The worker process: load the model, then run the loop until the daemon disconnects."""

import contextlib
import gc
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from homeserve.kinds.text.protocol import Load, Slept
from homeserve.kinds.text.worker.loop import Asleep, Loop
from homeserve.process.channel import Loaded, connect_to_parent, log_to_parent
from homeserve.values.engine import EngineParams
from homeserve.values.errors import HomeserveError, NoGpuError

if TYPE_CHECKING:
    from homeserve.kinds.text.worker.runner import LlamaRunner


def load_llama(model_path: Path, params: EngineParams) -> "LlamaRunner":
    try:
        from homeserve.kinds.text.worker.runner import LlamaRunner
    except (ImportError, OSError, RuntimeError) as error:
        # A GPU build cannot even be imported until its driver is there.
        failure = NoGpuError if params.placement.gpu else HomeserveError
        raise failure(f"llama.cpp cannot be started ({error}). Run `homeserve doctor` for the fix.") from None
    return LlamaRunner(model_path, params)


def main(load_runner: Callable[[Path, EngineParams], "LlamaRunner"] = load_llama) -> None:
    channel = connect_to_parent()
    with contextlib.suppress(EOFError, ConnectionError):
        load: Load = channel.receive()
        try:
            load.model.verify()
            runner = load_runner(load.model.path, load.params)
            load.model.verify()
        except HomeserveError as error:
            channel.send(error)
            return
        runner.rows_file = load.rows_file
        loop = Loop(channel, runner, load.params, load.policy)
        if load.slept:
            runner.saved.take_over(load.store_file, load.slept.extents)
            loop.scheduler.cache.store.take_over(load.slept.entries)
        gc.freeze()  # the collector need not walk the libraries again in the middle of a reply
        channel.send(Loaded(runner.allocations, runner.devices, runner.traits.rewinds))
        try:
            while True:
                loop.step()
        except Asleep:
            channel.send(Slept(loop.scheduler.cache.store.entries, runner.saved.hand_over(load.store_file)))
            os._exit(0)
        except HomeserveError as error:
            log_to_parent("error", str(error))
            os._exit(1)  # without waiting for a grammar's thread, or for a lost GPU
