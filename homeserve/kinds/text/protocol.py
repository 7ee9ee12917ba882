"""The messages between an `Engine` and its worker."""

from typing import NamedTuple

from homeserve.models.model_file import ModelFile
from homeserve.scheduler.plan import Change
from homeserve.scheduler.policy import Policy
from homeserve.scheduler.store import Saved
from homeserve.values.engine import EngineParams
from homeserve.values.jobs import Job, NextTurn


class Extent(NamedTuple):
    """The place of a saved state in the host cache's file."""

    offset: int
    size_bytes: int


class Slept(NamedTuple):
    """A worker's last message before it sleeps: the index of its host cache, for the next worker."""

    entries: list[Saved]
    extents: dict[int, Extent]


class Load(NamedTuple):
    """The first message. The worker answers `Loaded` or a HomeserveError."""

    model: ModelFile
    params: EngineParams
    policy: Policy
    store_file: int
    """The inherited descriptor of the host cache's file in RAM, which outlives the worker."""
    slept: Slept | None
    rows_file: int = -1
    """The inherited descriptor of the file of pictures' rows, or -1."""


class Cancel(NamedTuple):
    request_id: str


class Hold(NamedTuple):
    """Stop or resume taking steps, so that another model can use the device."""

    held: bool


class ReadAhead(NamedTuple):
    """Tells the worker to prefill the start of a chat's next prompt when idle. It sends no answer."""

    request_id: str
    next_turn: NextTurn


class Sleep:
    """Tells the worker to answer with `Slept` and exit."""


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
    """The worker's message after each step: what it did, what changed, and which requests are next.

    If the next step holds other requests, this is sent before it runs, so that a crash can be blamed on them.
    """

    at_s: float
    step: Step | None
    changes: list[Change]
    usage: Usage
    next_requests: list[str]
    expected_s: float
    """How long the next step should take."""
