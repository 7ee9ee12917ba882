"""The doctor's check of batching: whether, going by the history, it raises throughput on this box."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from statistics import median

from homeserve.doctor.findings import Finding, note, ok, warning
from homeserve.history.summary import measure_overlap, per_token_s
from homeserve.values.records import Record

ENOUGH_REQUESTS = 20
ENOUGH_REPLIES = 3
RARE_OVERLAP = 0.05
WORTHWHILE_GAIN = 1.15
_SHORTEST_REPLY_TOKENS = 16
_MEASURE = "Run `homeserve replay` to measure 1, 2, 4 and 8 at once."


def explain_batching(batching: str, slots: int, records: Sequence[Record]) -> Finding:
    if batching == "static":
        message = "Batching is static: a new request waits until the whole batch has ended."
        return warning("batching", message, "Set `batching: continuous`.")
    overlap = measure_overlap(records)
    overlapping = overlap.share_above(1)
    if slots == 1:
        message = "With one slot nothing is batched."
        if overlapping < RARE_OVERLAP:
            return note("batching", message, "Raise `limits.slots` if requests come to overlap.")
        message += f" {overlapping:.0%} of requests arrived while another was there."
        return warning("batching", message, "Raise `limits.slots`.")
    if overlap.requests >= ENOUGH_REQUESTS and overlapping < RARE_OVERLAP:
        message = (
            f"Only {overlapping:.0%} of requests arrived while another was there: there is little to batch."
        )
        return note("batching", message, "Lower `limits.slots`, and spend the memory on `limits.context`.")
    alone, together = _total_rates(records)
    if min(len(alone), len(together)) < ENOUGH_REPLIES:
        return note("batching", "Too few replies on record, alone and together, to measure a gain.", _MEASURE)
    gain = median(together) / median(alone)
    rates = f"{median(together):,.0f} tok/s in all when replies overlap, against {median(alone):,.0f} alone"
    if gain >= WORTHWHILE_GAIN:
        return ok("batching", f"{rates}: {gain:.1f} times as much. No single reply gets faster.")
    return warning(
        "batching",
        f"No gain: {rates}. One reply already takes all the arithmetic this device has.",
        "If layers run on the CPU, make room for `gpu.layers: all` and `gpu.experts_in_ram: 0`.",
        "On a CPU, set `threads` to its physical cores.",
        "Lower `limits.slots`: more still shorten waits, but add no throughput.",
    )


def _total_rates(records: Sequence[Record]) -> tuple[list[float], list[float]]:
    """Estimate total tokens a second from each reply, as two lists: those run alone, and with others."""
    answered = [record for record in records if record.output_tokens]
    writing = _Occupancy(_writing_span(record) for record in answered if not record.timings.pauses)
    # Replies that overlap a prefill are left out, as are those that overlap a paused reply.
    disturbed = _Occupancy(map(_disturbing_span, answered))
    alone, together = [], []
    for record in answered:
        token_s = per_token_s(record)
        if not token_s or record.output_tokens < _SHORTEST_REPLY_TOKENS:
            continue
        span = _writing_span(record)
        if disturbed.mean(*span) > 0.2:
            continue
        company = writing.mean(*span)
        if company < 1.1:
            alone.append(company / token_s)
        elif company > 1.8:
            together.append(company / token_s)
    return alone, together


def _writing_span(record: Record) -> tuple[float, float]:
    end = record.arrived_at + record.total_s
    return end - record.timings.decode_s, end


def _disturbing_span(record: Record) -> tuple[float, float]:
    first_token_at, end = _writing_span(record)
    return first_token_at - record.timings.prefill_s, end if record.timings.pauses else first_token_at


class _Occupancy:
    """Given time intervals, computes how many were open on average between any two moments."""

    def __init__(self, spans: Iterable[tuple[float, float]]) -> None:
        self._moments, self._open, self._areas = [0.0], [0], [0.0]
        for moment, change in sorted(edge for start, end in spans for edge in ((start, 1), (end, -1))):
            self._areas.append(self._area_until(moment))
            self._open.append(self._open[-1] + change)
            self._moments.append(moment)

    def mean(self, start: float, end: float) -> float:
        return (self._area_until(end) - self._area_until(start)) / (end - start) if end > start else 0.0

    def _area_until(self, moment: float) -> float:
        index = bisect_right(self._moments, moment) - 1
        return self._areas[index] + self._open[index] * (moment - self._moments[index])
