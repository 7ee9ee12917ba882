"""What one engine needs of each memory, against what is free there."""

from dataclasses import dataclass

from homeserve.values.engine import EngineParams


@dataclass(frozen=True, slots=True)
class Budget:
    """One memory: a card's, a lent device's, or host RAM."""

    device: str
    label: str
    capacity_bytes: int | None
    free_bytes: int | None
    weights_bytes: int
    cache_bytes: int
    compute_bytes: int
    runtime_bytes: int
    headroom_bytes: int
    host_cache_bytes: int = 0
    daemon_bytes: int = 0
    shared_bytes: int = 0
    """What an integrated GPU draws from this RAM. Its own budget lists the parts."""
    pictures_bytes: int = 0
    """The projector, and the processes that read and encode pictures."""
    expert_cache_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        """The model's peak with every slot full."""
        allocated_bytes = self.weights_bytes + self.cache_bytes + self.expert_cache_bytes + self.compute_bytes
        return allocated_bytes + self.runtime_bytes + self.pictures_bytes

    @property
    def needed_bytes(self) -> int:
        beside = self.host_cache_bytes + self.daemon_bytes + self.shared_bytes
        return self.total_bytes + beside + self.headroom_bytes

    @property
    def left_bytes(self) -> int | None:
        """Negative when it does not fit."""
        return None if self.free_bytes is None else self.free_bytes - self.needed_bytes

    @property
    def short_bytes(self) -> int:
        """Where only the capacity can be read, what exceeds it is still known not to fit."""
        limit = self.capacity_bytes if self.free_bytes is None else self.free_bytes
        return 0 if limit is None else max(0, self.needed_bytes - limit)


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    params: EngineParams
    budgets: tuple[Budget, ...]
    """Each card's, then host RAM's."""

    @property
    def fits(self) -> bool:
        """No memory is known to be too small. A missing reading refuses nothing: see `checked`."""
        return not any(budget.short_bytes for budget in self.budgets)

    @property
    def checked(self) -> bool:
        """Every memory has a reading."""
        return all(budget.free_bytes is not None for budget in self.budgets)

    @property
    def host(self) -> Budget:
        return self.budgets[-1]

    @property
    def main(self) -> Budget:
        """The memory to speak of: the one that is shortest, else the one that holds the most cache."""
        return max(self.budgets, key=lambda budget: (budget.short_bytes, budget.cache_bytes))

    @property
    def weights_bytes(self) -> int:
        return sum(budget.weights_bytes for budget in self.budgets)

    @property
    def cache_bytes(self) -> int:
        return sum(budget.cache_bytes for budget in self.budgets)

    @property
    def expert_cache_bytes(self) -> int:
        return sum(budget.expert_cache_bytes for budget in self.budgets)

    @property
    def compute_bytes(self) -> int:
        return sum(budget.compute_bytes for budget in self.budgets)

    @property
    def total_bytes(self) -> int:
        return sum(budget.total_bytes for budget in self.budgets)
