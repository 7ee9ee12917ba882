"""The messages between an `Engine` and its worker."""

from typing import NamedTuple

from homeserve.models.model_file import ModelFile
from homeserve.scheduler.plan import Change
from homeserve.scheduler.policy import Policy
from homeserve.scheduler.store import Saved
from homeserve.values.engine import EngineParams
from homeserve.values.jobs import Job, NextTurn


class Extent(NamedTuple):
    """Where a saved state lies in the store's file."""

    offset: int
    size_bytes: int


class Slept(NamedTuple):
    """A worker's last message before a sleep: its host store, for the next worker."""

    entries: list[Saved]
    extents: dict[int, Extent]


class Load(NamedTuple):
    """The first message. The worker answers `Loaded` or a HomeserveError."""

    model: ModelFile
    params: EngineParams
    policy: Policy
    store_file: int
    """An inherited descriptor of a file in RAM, which outlives the worker."""
    slept: Slept | None
    rows_file: int = -1
    """Likewise, with the rows of pictures."""


class Cancel(NamedTuple):
    request_id: str


class Hold(NamedTuple):
    """While held, a worker takes no steps: another model has the device."""

    held: bool


class ReadAhead(NamedTuple):
    """While idle, read how the chat that this request ended is expected to go on. Nothing is reported."""

    request_id: str
    next_turn: NextTurn


class Sleep:
    """The worker answers `Slept`, and ends."""


Command = Job | Cancel | Hold | Policy | ReadAhead | Sleep


class Step(NamedTuple):
    duration_s: float
    native_s: float
    over_target: bool


class Usage(NamedTuple):
    active_cells: int = 0
    used_cells: int = 0
    host_bytes: int = 0


class Report(NamedTuple):
    """One message a step: what the last step did, what changed since, and who is in the next.

    If the next step has other requests, it leaves before that runs, so that a crash has known suspects.
    """

    at_s: float
    step: Step | None
    changes: list[Change]
    usage: Usage
    next_requests: list[str]
    expected_s: float
    """How long the next step should take."""
