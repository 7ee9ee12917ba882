"""What the owner asked of a replay."""

from dataclasses import dataclass, field

from homeserve.loadgen.server import REQUEST_TIMEOUT_S
from homeserve.loadgen.workload import Workload, load_workload
from homeserve.tuning.objective import Objective
from homeserve.tuning.result import Played
from homeserve.values.errors import UsageError

LEVELS = (1, 2, 4, 8)
FULL_BUDGET_S = 300.0
QUICK_BUDGET_S = 45.0


@dataclass(frozen=True, slots=True)
class ReplayOptions:
    workload: Workload = field(default_factory=lambda: load_workload("household"))
    levels: tuple[int, ...] = LEVELS
    """The levels of concurrency to run, in rising order. The first is 1, the baseline."""
    quick: bool = False
    all_levels: bool = False
    context_tokens: int | None = None
    """The context to aim for, in place of the objective's."""
    pool_tokens: int | None = None
    """An upper bound on the pool."""
    minutes: float | None = None
    timeout_s: float = REQUEST_TIMEOUT_S
    objective: Objective | None = None
    """The objective to use in place of the profile's."""

    def __post_init__(self) -> None:
        if self.quick and self.workload.fills_context:
            raise UsageError("A workload that fills the context cannot be cut short. Leave out --quick.")

    @property
    def budget_s(self) -> float:
        """The time allowed for the levels. The worst case is not counted in it."""
        if self.minutes:
            return self.minutes * 60
        return QUICK_BUDGET_S if self.quick else FULL_BUDGET_S

    @property
    def played(self) -> Played:
        return Played(**self.workload.model_dump(include={"name", "description", "arrivals", "seed"}))
