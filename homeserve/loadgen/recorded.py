"""Turn the request history into a workload to replay, and into advice on the number of slots."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from homeserve.history.summary import measure_overlap
from homeserve.loadgen.workload import LONGEST_TOKENS, RECORDED, RequestTemplate, Workload
from homeserve.values.errors import HomeserveError
from homeserve.values.records import Record
from homeserve.values.text import format_moment

STRETCH_S = 180.0
_IDLE_S = 1.0
"""Idle gaps in the history are shortened to this."""
_MOST_REQUESTS = 200
_REQUESTS_FOR_ADVICE = 30
_RARE_SHARE = 0.05


def _replayable(records: Sequence[Record]) -> list[Record]:
    """Return the answered requests, oldest first. Only those have a reply length to copy."""
    answered = (
        record
        for record in records
        if all(0 < n <= LONGEST_TOKENS for n in (record.prompt_tokens, record.output_tokens))
    )
    return sorted(answered, key=lambda record: record.arrived_at)


def busiest_stretch(records: Sequence[Record], stretch_s: float = STRETCH_S) -> list[Record]:
    """Return the requests of the window of `stretch_s` with the most time in the server. Latest wins."""
    ordered = _replayable(records)
    spent_s = [0.0, *itertools.accumulate(record.total_s for record in ordered)]
    best, first = (0.0, 0, 0), 0
    for end, record in enumerate(ordered, start=1):
        while record.arrived_at - ordered[first].arrived_at > stretch_s or end - first > _MOST_REQUESTS:
            first += 1
        best = max(best, (spent_s[end] - spent_s[first], first, end))
    return ordered[best[1] : best[2]]


def recorded_workload(records: Sequence[Record]) -> Workload:
    """Make a workload with the classes, lengths, cache hits and timing of the history's busiest window."""
    stretch = busiest_stretch(records)
    if not stretch:
        raise HomeserveError(
            "The history holds no answered requests yet, so there is nothing to replay. "
            "Use the daemon for a few days first, or leave out --workload."
        )
    began_at = busy_until = stretch[0].arrived_at
    people = {owner: number for number, owner in enumerate(Counter(r.owner for r in stretch), start=1)}
    skipped_s, kinds = 0.0, []
    for record in stretch:
        skipped_s += max(0.0, record.arrived_at - busy_until - _IDLE_S)
        busy_until = max(busy_until, record.arrived_at + record.total_s)
        cached_tokens = min(record.timings.cached_tokens, record.prompt_tokens - 1)
        kind = {
            "name": f"person {people[record.owner]}",
            "class": record.request_class,
            "shared_tokens": cached_tokens,
            "prompt_tokens": record.prompt_tokens - cached_tokens,
            "reply_tokens": record.output_tokens,
            "at_s": round(record.arrived_at - began_at - skipped_s, 3),
        }
        kinds.append(RequestTemplate.model_validate(kind))
    description = f"The busiest stretch in the history, from {format_moment(began_at)}"
    return Workload(name=RECORDED, description=description, arrivals="scripted", requests=tuple(kinds))


@dataclass(frozen=True, slots=True)
class OverlapStats:
    """How often the requests in the history overlapped."""

    requests: int
    overlapping_share: float
    """The share of requests that arrived while another was in the server."""
    peak: int
    enough_slots: int
    """The fewest slots with which 95% of requests would have found a free one."""

    @property
    def rarely_overlap(self) -> bool:
        return self.requests >= _REQUESTS_FOR_ADVICE and self.enough_slots <= 2

    def sentences(self) -> list[str]:
        fact = (
            f"{self.overlapping_share:.0%} of this household's last {self.requests:,} requests arrived while "
            f"another was running; the most at once was {self.peak}."
        )
        if self.requests < _REQUESTS_FOR_ADVICE:
            return [fact, "That is too few requests to judge its habits by."]
        if not self.rarely_overlap:
            return [fact, f"With {self.enough_slots} slots, 95% of them would have found one free."]
        slots = "1 slot" if self.enough_slots == 1 else f"{self.enough_slots} slots"
        advice = (
            f"Requests rarely overlap here: {slots} would have served 95% of them at once. "
            "Prefer fewer slots, and spend the memory on a longer context."
        )
        return [fact, advice]


def read_overlap_stats(records: Sequence[Record]) -> OverlapStats | None:
    """Measure how often requests overlapped. Return None if none was answered."""
    if not _replayable(records):
        return None
    overlap = measure_overlap(records)
    enough = next(slots for slots in itertools.count(1) if overlap.share_above(slots) <= _RARE_SHARE)
    return OverlapStats(overlap.requests, overlap.share_above(1), overlap.peak, enough)
