"""Ask llama.cpp what it would allocate. A child process does it, and reads no weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from homeserve.hardware.build import require_engine
from homeserve.process.child import call
from homeserve.values.engine import Allocation, Device, EngineParams, Placement
from homeserve.values.pictures import ProjectorUsage

_TIMEOUT_S = 60  # a GPU driver's first start can take many seconds


@dataclass(frozen=True, slots=True)
class DryRun:
    devices: tuple[Device, ...]
    """Those the run used. Empty if it ran on the CPU, as it does when an expected device is absent."""
    gpu_problem: str | None
    allocations: tuple[tuple[Allocation, ...], ...]
    """For each set of parameters, what each device would hold."""


def dry_run(path: Path, all_params: Sequence[EngineParams]) -> DryRun:
    """All take the first one's placement and head. Raises HomeserveError if llama.cpp refuses or dies."""
    require_engine()
    run: DryRun = call("homeserve.llama.probes.dry_run", (path, tuple(all_params)), _TIMEOUT_S)
    return run


def read_devices(placement: Placement) -> tuple[Device, ...]:
    """The devices as llama.cpp reads them, with no model. Raises HomeserveError if one is absent."""
    require_engine()
    devices: tuple[Device, ...] = call("homeserve.llama.probes.devices", (placement,), _TIMEOUT_S)
    return devices


def dry_run_embedder(path: Path, params: EngineParams, reranks: bool) -> list[Allocation]:
    """Raises HomeserveError if llama.cpp refuses or dies, or if a card that `params` names is absent."""
    require_engine()
    measured: list[Allocation] = call("homeserve.llama.probes.embedder", (path, params, reranks), _TIMEOUT_S)
    return measured


def dry_run_projector(path: Path) -> ProjectorUsage:
    """Raises HomeserveError if llama.cpp refuses or dies."""
    require_engine()
    usage: ProjectorUsage = call("homeserve.llama.probes.projector", (path,), _TIMEOUT_S)
    return usage
