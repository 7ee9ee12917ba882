"""What a household asks for, whatever the server's slots: busy spells of requests at their full lengths."""

import math
from collections.abc import Iterator
from dataclasses import replace

from homeserve.loadgen.script import RequestShape, arrival_times, draw
from homeserve.loadgen.text import TokenEstimator
from homeserve.loadgen.workload import Workload

_LEAST_REQUESTS, _MOST_REQUESTS = 32, 64


def busy_spells(
    workload: Workload, rate_per_s: float, estimator: TokenEstimator, context_tokens: int, wave_size: int = 1
) -> Iterator[list[RequestShape]]:
    """Yield an endless, deterministic series of bursts: shuffled rounds of the workload at random times.

    Requests arrive `wave_size` at a time. A scripted workload keeps its own times in every burst.
    """
    scripted, count = workload.arrivals == "scripted", workload.round_requests
    if not scripted:
        count = min(count * math.ceil(_LEAST_REQUESTS / count), _MOST_REQUESTS)
    while True:
        shapes = draw(workload, count, estimator, context_tokens=context_tokens)
        if not scripted:
            times_s = arrival_times(math.ceil(count / wave_size), rate_per_s / wave_size, workload.seed)
            shapes = [replace(shape, at_s=times_s[n // wave_size]) for n, shape in enumerate(shapes)]
        yield shapes
        workload = workload.model_copy(update={"seed": workload.seed + 1})
