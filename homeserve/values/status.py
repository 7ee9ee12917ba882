"""The engine's part of `/status`. Field names are public: add, never rename."""

from typing import Literal

from pydantic import BaseModel

from homeserve.values.engine import Allocation, Device
from homeserve.values.jobs import RequestClass

EngineState = Literal["loading", "ready", "sleeping", "restarting", "draining"]
Phase = Literal["waiting", "prefill", "decode", "paused"]
Stage = Literal["reading", "tokenizing", "engine", "sending"]


class RequestView(BaseModel):
    id: str
    owner: str
    request_class: RequestClass
    model: str = ""
    """Empty until its body has been read."""
    stage: Stage = "engine"
    phase: Phase
    """`waiting` until it reaches the engine, and `paused` while its client reads the rest afterwards."""
    slot: int | None
    prompt_tokens: int
    computed_tokens: int
    cached_tokens: int
    output_tokens: int
    tokens_per_s: float | None
    age_s: float
    pauses: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class SlotWork(BaseModel):
    """What one slot computed in one step."""

    slot: int
    request_id: str
    request_class: RequestClass
    phase: Literal["prefill", "decode"]
    tokens: int
    computed_tokens: int = 0
    """How many of the request's tokens have been computed in all, after this step."""


class StepView(BaseModel):
    number: int
    duration_s: float
    work: list[SlotWork]


class PoolView(BaseModel):
    """How the cache is used. A cell that several requests share counts once."""

    active_tokens: int
    cached_tokens: int
    free_tokens: int
    host_bytes: int
    host_limit_bytes: int


class EngineTotals(BaseModel):
    """An engine's counters since it was started."""

    steps: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """A token that a grammar forced counts as both drafted and accepted."""
    pauses: int = 0
    restarts: int = 0
    steps_over_target: int = 0
    """Steps planned to last longer than a class's `pause_s`, since shorter ones were inefficient."""
    busy_s: float = 0.0
    native_s: float = 0.0
    """The part of `busy_s` spent inside llama.cpp."""


class EngineStatus(BaseModel):
    state: EngineState
    detail: str
    """Why the engine is not ready, and the way out. Empty when it is."""
    batching: Literal["continuous", "static"]
    slots: int
    context: int
    pool_tokens: int
    sequences: int
    step_tokens: int
    running: int
    waiting: int
    paused: int
    worker_pid: int | None
    allocations: list[Allocation]
    devices: list[Device] = []
    """The cards and lent devices in use, with their readings from before the model was loaded."""
    pool: PoolView
    totals: EngineTotals
    requests: list[RequestView]
    steps: list[StepView]
    """The most recent steps, oldest first."""
