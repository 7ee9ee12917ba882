"""Ask llama.cpp what it would allocate. A child process does it, and reads no weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from homeserve.engine.child import call
from homeserve.hardware.build import require_engine
from homeserve.values.errors import HomeserveError
from homeserve.values.geometry import Allocation, Geometry, Placement

_TIMEOUT_S = 60  # a GPU driver's first start can take many seconds


@dataclass(frozen=True, slots=True)
class EngineCard:
    """A card as llama.cpp sees it."""

    name: str
    description: str
    pci_address: str | None
    unified: bool
    free_bytes: int | None
    total_bytes: int | None


@dataclass(frozen=True, slots=True)
class DryRun:
    cards: tuple[EngineCard, ...]
    """Those the run used. Empty if it ran on the CPU, as it does when an expected GPU is absent."""
    gpu_problem: str | None
    allocations: tuple[tuple[Allocation, ...], ...]
    """For each geometry, what each device would hold."""


def dry_run(path: Path, geometries: Sequence[Geometry]) -> DryRun:
    """The geometries share the first one's placement. Raises HomeserveError if llama.cpp refuses or dies."""
    return _ask(geometries[0].placement, path, tuple(geometries))


def find_cards(placement: Placement) -> DryRun:
    """Only start llama.cpp and look for the cards. Raises HomeserveError if it cannot start."""
    return _ask(placement, None, ())


def _ask(placement: Placement, path: Path | None, geometries: tuple[Geometry, ...]) -> DryRun:
    require_engine()
    answer: DryRun | str = call("homeserve.engine.dryrun_child", (placement, path, geometries), _TIMEOUT_S)
    if isinstance(answer, str):
        raise HomeserveError(answer)
    return answer
