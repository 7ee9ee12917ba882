"""What homeserve's own work adds to a 7 ms step at 8 streams, and what sampling a large vocabulary costs.

    python -m benchmarks.overhead

It prints one JSON object. Run it on a quiet machine.
"""

import json
import statistics
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from benchmarks.footprint import cpu_s
from benchmarks.sleeping_worker import STEP_S
from homeserve.engine.worker.sampling import Sampler
from homeserve.values.jobs import Job, Owner, Prompt, Sampling
from tests.support.daemon import Daemon, running_daemon
from tests.support.shaped import Vocabulary, write_shape
from tests.support.wire import CHAT, endless

STREAMS, REPLY_TOKENS = 8, 1000
VOCABULARY = 150_000


def stream(daemon: Daemon) -> None:
    with daemon.http.stream("POST", CHAT, json=endless(max_tokens=REPLY_TOKENS)) as response:
        if not b"".join(response.raise_for_status().iter_raw()).endswith(b"[DONE]\n\n"):
            raise RuntimeError(f"A stream failed:\n{daemon.log()}")


def bare_sleep_s() -> float:
    """The kernel wakes a sleeper a little late, and that is no work of ours."""
    return timeit.timeit(lambda: time.sleep(STEP_S), number=200) / 200


def step_overhead_ms(folder: Path) -> dict[str, float]:
    model = write_shape("tiny-dense", folder / "tiny.gguf", Vocabulary())
    settings = {"limits": {"slots": STREAMS, "context": 2048}}
    with running_daemon(model, folder, settings, "benchmarks.sleeping_worker") as daemon:
        http = [psutil.Process(daemon.process.pid)]
        before_s, began_s = cpu_s(http), time.perf_counter()
        with ThreadPoolExecutor(STREAMS) as pool:
            list(pool.map(stream, [daemon] * STREAMS))
        wall_s, http_s = time.perf_counter() - began_s, cpu_s(http) - before_s
        totals = daemon.status()["totals"]
    per_step_ms = 1000 / totals["steps"]
    return {
        "added_ms_per_step": wall_s * per_step_ms - 1000 * bare_sleep_s(),
        "of_which_between_steps_ms": (totals["busy_s"] - totals["native_s"]) * per_step_ms,
        "http_cpu_ms_per_step": http_s * per_step_ms,
    }


def sampling_ms(settings: Sampling) -> float:
    """For one token. Logits with a spread of 3 have a tail as fat as a real model's."""
    rows = 3 * np.random.default_rng(0).standard_normal((16, VOCABULARY), np.float32)
    sampler = Sampler(Job("", Prompt((0,)), Owner(""), sampling=settings), end_tokens=[0])
    times_s = []
    for row in [*rows] * 10:
        began_s = time.perf_counter()
        sampler.sample(row)
        times_s.append(time.perf_counter() - began_s)
    return 1000 * statistics.median(times_s)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        figures = step_overhead_ms(Path(folder))
    figures["sampling_default_ms"] = sampling_ms(Sampling())
    figures["sampling_greedy_ms"] = sampling_ms(Sampling(temperature=0))
    figures["sampling_without_top_k_ms"] = sampling_ms(Sampling(top_k=0))
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}, indent=2))


if __name__ == "__main__":
    main()
