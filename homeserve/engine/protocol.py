"""The messages between the supervisor and its worker."""

from pathlib import Path
from typing import NamedTuple

from homeserve.scheduler.plan import Change
from homeserve.scheduler.policy import Policy
from homeserve.values.geometry import Allocation, Device, Geometry
from homeserve.values.jobs import Job


class Load(NamedTuple):
    """The first message. The worker answers `Loaded` or `LoadFailed`."""

    model_path: Path
    geometry: Geometry
    policy: Policy


class Cancel(NamedTuple):
    request_id: str


Command = Job | Cancel | Policy


class Loaded(NamedTuple):
    allocations: list[Allocation]
    devices: list[Device]


class LoadFailed(NamedTuple):
    message: str
    gpu_missing: bool


class Failed(NamedTuple):
    request_id: str
    message: str


Work = tuple[str, int, int, int | None, bytes]
"""A request's id, the tokens computed in this step and in all, and the token sampled, with its bytes."""


class Step(NamedTuple):
    duration_s: float
    native_s: float
    over_target: bool
    work: list[Work]


class Report(NamedTuple):
    """One message a step: what the last step did, then what changed in planning the next.

    It leaves before the next step runs, so if that step kills the worker, the supervisor knows who was in it.
    """

    at_s: float
    step: Step | None
    changes: list[Change | Failed]
    expected_s: float | None
    """How long the next step should take: 0 for decodes alone, None if there is no next step."""
    active_cells: int
    used_cells: int
    host_bytes: int
