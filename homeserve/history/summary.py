"""Statistics over request records. The field names are public, as `recent` in `/status`."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from homeserve.config.settings import ClassSettings
from homeserve.values.jobs import REQUEST_CLASSES, RequestClass
from homeserve.values.records import Record, percentiles

_MOST_SENDERS = 3


class Spread(BaseModel):
    p50: float
    p95: float


class ClassSummary(BaseModel):
    """Counts and latencies for one request class. A latency is None if no request got that far."""

    requests: int
    completed: int
    on_target: int
    """Completed requests that met every target of their class."""
    first_token_s: Spread | None
    per_token_s: Spread | None
    queue_s: Spread | None
    prefill_s: Spread | None
    longest_pause_s: Spread | None
    total_s: Spread | None


class OwnerUse(BaseModel):
    owner: str
    label: str
    requests: int
    rejected: int
    prompt_tokens: int
    output_tokens: int
    last_seen_at: float


class DailyUse(OwnerUse):
    day: str
    """The local date, as in 2026-12-31."""


class Trimming(BaseModel):
    """The requests whose oldest messages were left out so that they fitted."""

    requests: int = 0
    most_dropped_messages: int = 0
    labels: list[str] = []
    """The display names of those who sent these requests, sorted."""


class Summary(BaseModel):
    requests: int
    prompt_tokens: int
    """This and `cached_tokens` count only the requests that reached their first token."""
    cached_tokens: int
    output_tokens: int
    classes: dict[RequestClass, ClassSummary]
    """Only the classes that had requests."""
    rejections: dict[str, int]
    """Counts by error code, commonest first. `failures` has the same form."""
    failures: dict[str, int]
    owners: list[OwnerUse]
    trimming: Trimming = Trimming()
    senders: dict[str, list[str]] = {}
    """For each error code, the senders that got it most often, such as "kitchen on /api/chat"."""


class Recent(Summary):
    """A summary of the text requests that ended in the last `window_s`, at most the last 1,000."""

    window_s: float
    history_problem: str
    """Why requests are not being saved. Empty when they are."""


def first_token_s(record: Record) -> float | None:
    return record.timings.queue_s + record.timings.prefill_s if record.output_tokens else None


def per_token_s(record: Record) -> float | None:
    return record.timings.decode_s / (record.output_tokens - 1) if record.output_tokens > 1 else None


def is_on_target(record: Record, targets: ClassSettings) -> bool:
    return targets.is_met(
        first_token_s=first_token_s(record),
        per_token_s=per_token_s(record),
        pause_s=record.timings.longest_pause_s,
        done_s=record.total_s,
    )


def spread(values: Iterable[float | None]) -> Spread | None:
    if not (measured := [value for value in values if value is not None]):
        return None
    p50, p95 = percentiles(measured, 50, 95)
    return Spread(p50=p50, p95=p95)


def use_by_owner(records: Iterable[Record]) -> list[OwnerUse]:
    """Total each owner's requests and tokens, heaviest user first."""
    by_owner: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        by_owner[record.owner].append(record)
    uses = [
        OwnerUse(
            owner=owner,
            label=theirs[-1].owner_label or owner,
            requests=len(theirs),
            rejected=sum(record.outcome == "rejected" for record in theirs),
            prompt_tokens=sum(record.prompt_tokens for record in theirs if record.outcome != "rejected"),
            output_tokens=sum(record.output_tokens for record in theirs),
            last_seen_at=max(record.arrived_at for record in theirs),
        )
        for owner, theirs in by_owner.items()
    ]
    return sorted(uses, key=lambda use: use.prompt_tokens + use.output_tokens, reverse=True)


def summarize(records: Sequence[Record], classes: Mapping[RequestClass, ClassSettings]) -> Summary:
    answered = [record for record in records if record.output_tokens]
    by_class = {name: [r for r in records if r.request_class == name] for name in REQUEST_CLASSES}
    return Summary(
        requests=len(records),
        prompt_tokens=sum(record.prompt_tokens for record in answered),
        cached_tokens=sum(record.timings.cached_tokens for record in answered),
        output_tokens=sum(record.output_tokens for record in answered),
        classes={name: _summarize_class(group, classes[name]) for name, group in by_class.items() if group},
        rejections=dict(Counter(r.reason for r in records if r.outcome == "rejected").most_common()),
        failures=dict(Counter(r.reason for r in records if r.outcome == "failed").most_common()),
        owners=use_by_owner(records),
        trimming=_trimming([record for record in records if record.dropped_messages]),
        senders=senders_by_error(records),
    )


def senders_by_error(records: Iterable[Record]) -> dict[str, list[str]]:
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for record in records:
        if record.outcome in ("rejected", "failed"):
            sender = record.owner_label or record.owner
            found[record.reason][f"{sender} on {record.route}" if record.route else sender] += 1
    return {reason: [name for name, _ in met.most_common(_MOST_SENDERS)] for reason, met in found.items()}


def _trimming(trimmed: Sequence[Record]) -> Trimming:
    return Trimming(
        requests=len(trimmed),
        most_dropped_messages=max((record.dropped_messages for record in trimmed), default=0),
        labels=sorted({record.owner_label or record.owner for record in trimmed}),
    )


def _summarize_class(records: Sequence[Record], targets: ClassSettings) -> ClassSummary:
    completed = [record for record in records if record.outcome == "completed"]
    answered = [record.timings for record in records if record.output_tokens]
    return ClassSummary(
        requests=len(records),
        completed=len(completed),
        on_target=sum(is_on_target(record, targets) for record in completed),
        first_token_s=spread(map(first_token_s, records)),
        per_token_s=spread(map(per_token_s, records)),
        queue_s=spread(timings.queue_s for timings in answered),
        prefill_s=spread(timings.prefill_s for timings in answered),
        longest_pause_s=spread(timings.longest_pause_s for timings in answered),
        total_s=spread(record.total_s for record in completed),
    )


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
