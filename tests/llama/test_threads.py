import os
import subprocess
from types import SimpleNamespace

import llama_cpp

from homeserve.llama.native import threads
from homeserve.llama.native.context import Context
from homeserve.llama.native.model import load_model
from homeserve.scheduler.plan import Chunk
from homeserve.values.engine import EngineParams
from tests.support.waiting import wait_for


def test_cores_that_other_programs_keep_busy_are_not_free():
    busy = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in os.sched_getaffinity(0)]
    try:
        wait_for(lambda: threads.free_cores().count < len(busy))
    finally:
        for program in busy:
            program.kill()
            program.wait()


def test_each_pass_takes_the_free_cores_up_to_its_limit_and_computes_the_same(tiny_dense, monkeypatch):
    free = SimpleNamespace(count=0)
    monkeypatch.setattr(threads, "free_cores", lambda: free)
    params = EngineParams(1, 64, 256, 1, threads=3)
    context, used, best = Context(load_model(tiny_dense, params.placement), params), [], set()
    for free.count in (0, 2, 8, 1):
        [logits] = context.compute([Chunk("", 0, 0, [70, 71, 72], 1)])
        used.append(llama_cpp.llama_n_threads(context.pointer))
        best.add(int(logits.argmax()))
        context.trim(0, 0)
    assert (used, len(best)) == ([1, 2, 3, 1], 1)
