"""How often a household's requests are really in the server at the same time."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

from homeserve.values.records import Record


@dataclass(frozen=True, slots=True)
class Overlap:
    """How many requests were in the server at the same time."""

    levels: tuple[int, ...]
    """For each admitted request, the number in the server when it arrived, itself included."""

    @property
    def requests(self) -> int:
        return len(self.levels)

    @property
    def peak(self) -> int:
        return max(self.levels, default=0)

    def share_above(self, level: int) -> float:
        """The share of requests that arrived to find `level` or more others there already."""
        return sum(seen > level for seen in self.levels) / len(self.levels) if self.levels else 0.0


def measure_overlap(records: Iterable[Record]) -> Overlap:
    ends: list[float] = []
    levels = []
    for record in sorted(records, key=lambda record: record.arrived_at):
        if record.outcome == "rejected":
            continue
        while ends and ends[0] <= record.arrived_at:
            heapq.heappop(ends)
        heapq.heappush(ends, record.arrived_at + record.total_s)
        levels.append(len(ends))
    return Overlap(tuple(levels))
