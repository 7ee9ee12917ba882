"""Decides which of the models that share a device may compute right now.

Two processes that each spin on every core stall each other, and two on one card spoil each other's step
times. So models that share a device take turns, by the same classes as the requests inside one model.
"""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

SPARE_TIME = sys.maxsize
"""The priority of work that no request waits for. It runs only while no other work needs the device."""
TURN_S = 0.25  # short enough that a reply which waits out a turn still meets its pause target
STARVED_S = 10.0  # how long the most urgent class may keep the device to itself
_HANDOVER_LIMIT_S = 1.0  # the longest wait for the previous process to finish its step

Model = TypeVar("Model", bound=Hashable)


class Holder(Hashable, Protocol):
    def hold(self, held: bool) -> None:
        """Pause computing so that another process can use the device, or resume if `held` is False."""


@dataclass(frozen=True, slots=True)
class Demand:
    priority: int
    """The priority of the process's most urgent request. Lower is more urgent."""
    devices: frozenset[str]
    stepping: bool = False
    """Whether the process is in a step, which it finishes even if it is paused."""


@dataclass(slots=True)
class _Turn:
    rank: float
    """The effective priority with which this turn was won. The process keeps it for `TURN_S`."""
    won_s: float
    began_s: float | None = None


class DeviceTurns(Generic[Model]):
    def __init__(self) -> None:
        self._turns: dict[Model, _Turn] = {}
        self._waiting_since_s: dict[Model, float] = {}

    @property
    def handing_over(self) -> bool:
        """Whether a process has won a turn, and waits for the last holder's step to end."""
        return any(turn.began_s is None for turn in self._turns.values())

    def choose(self, demands: Mapping[Model, Demand], now_s: float, top: int, share: float) -> set[Model]:
        """Pick the models that may compute. `top` is the most urgent class's priority.

        The most urgent goes first. One that has waited gets a turn all the same: equals alternate, and the
        less urgent wait long enough to get `share` of the time, or much longer behind the most urgent class.
        """
        since = {model: self._waiting_since_s.get(model, now_s) for model in demands}

        def rivals(model: Model) -> list[Model]:
            return [o for o in demands if o is not model and demands[o].devices & demands[model].devices]

        def rank(model: Model) -> float:
            priority = demands[model].priority
            if turn := self._turns.get(model):
                fresh = turn.began_s is None or now_s - turn.began_s < TURN_S
                return min(turn.rank, priority) if fresh else priority
            best = min((demands[other].priority for other in rivals(model)), default=priority)
            patience_s, due_rank = _when_due(priority, best, top, share)
            return due_rank if now_s - since[model] >= patience_s else priority

        ranks = {model: rank(model) for model in demands}
        turns: dict[Model, _Turn] = {}
        for model in sorted(
            demands, key=lambda model: (ranks[model], model not in self._turns, since[model])
        ):
            if not any(other in turns for other in rivals(model)):
                turn = turns[model] = self._turns.get(model) or _Turn(ranks[model], now_s)
                clear = not any(demands[other].stepping for other in rivals(model))
                if turn.began_s is None and (clear or now_s - turn.won_s >= _HANDOVER_LIMIT_S):
                    turn.began_s = now_s
        self._turns = turns
        self._waiting_since_s = {model: since[model] for model in demands if model not in turns}
        return {model for model, turn in turns.items() if turn.began_s is not None}


def _when_due(priority: int, rival: int, top: int, share: float) -> tuple[float, float]:
    """Return how long to wait behind a rival of that priority, and the effective priority after that."""
    if priority <= rival:
        return TURN_S, priority - 0.5
    if rival == top:
        return STARVED_S, top - 0.5
    return min(TURN_S * (1 - share) / share if share else STARVED_S, STARVED_S), top + 0.5
