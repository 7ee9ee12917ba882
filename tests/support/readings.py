"""Made-up readings of `/status`, for states that a test box cannot be put in."""

from homeserve.config.settings import DEFAULT_CLASSES
from homeserve.history.summary import Recent, summarize
from homeserve.status import DaemonStatus, ModelStatus
from homeserve.values.engine import Allocation
from homeserve.values.status import EngineTotals, PoolView, RequestView, SlotWork, StepView
from tests.support.boxes import box


def make_view(id="a", **changes):
    defaults = {
        "owner": "kitchen",
        "request_class": "chat",
        "phase": "decode",
        "slot": 0,
        "prompt_tokens": 200,
        "computed_tokens": 200,
        "cached_tokens": 0,
        "output_tokens": 10,
        "tokens_per_s": 20.0,
        "age_s": 1.5,
        "pauses": 0,
    }
    return RequestView(id=id, **defaults | changes)


def make_model(name, **changes):
    defaults = {
        "kind": "chat",
        "default": name == "tiny",
        "aliases": [],
        "state": "ready",
        "detail": "",
        "failed": False,
        "place": "CPU",
        "context": 8192,
        "estimated_bytes": 2**30,
        "running": 0,
        "waiting": 0,
        "worker_pid": 3,
        "allocations": [],
        "devices": [],
        "totals": EngineTotals(),
    }
    return ModelStatus(name=name, **defaults | changes)


def make_steps(*batches, first=1):
    """A batch has a letter for each slot: the request's id, in capitals while it reads, or a space."""

    def work(slot, letter):
        phase = "prefill" if letter.isupper() else "decode"
        return SlotWork(slot=slot, request_id=letter.lower(), request_class="chat", phase=phase, tokens=1)

    return [
        StepView(
            number=number, duration_s=0.01, work=[work(*each) for each in enumerate(batch) if each[1] != " "]
        )
        for number, batch in enumerate(batches, first)
    ]


def make_status(requests=(), records=(), history_problem="", **changes):
    phases = [view.phase for view in requests]
    summary = summarize(records, DEFAULT_CLASSES)
    defaults = {
        "state": "ready",
        "detail": "",
        "batching": "continuous",
        "slots": 4,
        "context": 8192,
        "pool_tokens": 32768,
        "sequences": 8,
        "step_tokens": 512,
        "running": phases.count("prefill") + phases.count("decode"),
        "waiting": phases.count("waiting"),
        "paused": phases.count("paused"),
        "worker_pid": 2,
        "allocations": [Allocation("CPU", 1000, 100, 10)],
        "pool": PoolView(
            active_tokens=1200, cached_tokens=3400, free_tokens=28168, host_bytes=0, host_limit_bytes=0
        ),
        "totals": EngineTotals(),
        "requests": requests,
        "steps": [],
        "version": "0.1.0",
        "model": "tiny",
        "host": "127.0.0.1",
        "port": 11435,
        "pid": 1,
        "uptime_s": 60.0,
        "classes": DEFAULT_CLASSES,
        "hardware": box(),
        "recent": Recent(**dict(summary), window_s=3600, history_problem=history_problem),
    }
    return DaemonStatus(**defaults | changes)
