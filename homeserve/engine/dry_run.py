"""Ask llama.cpp what it would allocate. A child process does it, and reads no weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from homeserve.engine.child import call
from homeserve.engine.picture_protocol import ProjectorUsage
from homeserve.hardware.build import require_engine
from homeserve.values.geometry import Allocation, Device, Geometry, Placement

_TIMEOUT_S = 60  # a GPU driver's first start can take many seconds


@dataclass(frozen=True, slots=True)
class DryRun:
    devices: tuple[Device, ...]
    """Those the run used. Empty if it ran on the CPU, as it does when an expected device is absent."""
    gpu_problem: str | None
    allocations: tuple[tuple[Allocation, ...], ...]
    """For each geometry, what each device would hold."""


def dry_run(path: Path, geometries: Sequence[Geometry]) -> DryRun:
    """All take the first one's placement and head. Raises HomeserveError if llama.cpp refuses or dies."""
    require_engine()
    run: DryRun = call("homeserve.engine.probes.dry_run", (path, tuple(geometries)), _TIMEOUT_S)
    return run


def read_devices(placement: Placement) -> tuple[Device, ...]:
    """The devices as llama.cpp reads them, with no model. Raises HomeserveError if one is absent."""
    require_engine()
    devices: tuple[Device, ...] = call("homeserve.engine.probes.devices", (placement,), _TIMEOUT_S)
    return devices


def dry_run_embedder(path: Path, geometry: Geometry, reranks: bool) -> list[Allocation]:
    """Raises HomeserveError if llama.cpp refuses or dies, or if a card that the geometry names is absent."""
    require_engine()
    measured: list[Allocation] = call(
        "homeserve.engine.probes.embedder", (path, geometry, reranks), _TIMEOUT_S
    )
    return measured


def dry_run_projector(path: Path) -> ProjectorUsage:
    """Raises HomeserveError if llama.cpp refuses or dies."""
    require_engine()
    usage: ProjectorUsage = call("homeserve.engine.probes.projector", (path,), _TIMEOUT_S)
    return usage
