"""Summary statistics of a run's requests. Field names are public, in `replay --json`."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from pydantic import BaseModel

from homeserve.config.settings import ClassSettings
from homeserve.loadgen.sample import Sample
from homeserve.values.jobs import REQUEST_CLASSES, RequestClass
from homeserve.values.records import percentiles

ClassTargets = Mapping[RequestClass, ClassSettings]
Percentile = Literal["p50", "p95", "p99"]

SAMPLES_NEEDED: dict[Percentile, int] = {"p50": 2, "p95": 20, "p99": 100}
"""The fewest samples with which each percentile is trusted: one sample is then expected beyond it."""


class SampledSpread(BaseModel):
    """Percentiles of a measurement. `too_few` names those with too few samples to trust."""

    samples: int
    p50: float
    p95: float
    p99: float
    too_few: list[Percentile]


class Figures(BaseModel):
    """Counts, rates and latencies of a group of requests. None means that the server did not report it.

    Tokens and times come from completed requests alone.
    """

    requests: int
    completed: int
    rejected: int
    timed_out: int
    failed: int
    stopped_early: int
    window_s: float
    goodput: float
    output_tokens: int | None
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens_per_s: float | None
    prompt_tokens_per_s: float | None
    ttft_s: SampledSpread | None
    tpot_s: SampledSpread | None
    itl_s: SampledSpread | None
    longest_pause_s: SampledSpread | None
    queue_s: SampledSpread | None
    completion_s: SampledSpread | None
    pauses: int | None
    peak_kv_tokens: int | None = None

    @property
    def reply_tokens_per_s(self) -> float | None:
        """The speed at which the median reply was generated."""
        return 1 / self.tpot_s.p50 if self.tpot_s and self.tpot_s.p50 else None


class Peaks(BaseModel):
    """The highest use of cache and memory that was seen on the server during a run."""

    kv_tokens: int | None = None
    kv_tokens_by_class: dict[RequestClass, int] = {}
    pool_tokens: int | None = None
    ram_bytes: int | None = None
    vram_bytes: int | None = None
    least_free_ram_bytes: int | None = None
    least_free_vram_bytes: int | None = None
    restarts: int | None = None


class Measurement(Figures):
    """The results of running a workload once, at one level of concurrency."""

    concurrency: int
    peak_streams: int
    """The most replies that were being written at the same moment."""
    fairness: float | None
    pool_tokens: int | None
    peak_ram_bytes: int | None
    peak_vram_bytes: int | None
    least_free_ram_bytes: int | None
    least_free_vram_bytes: int | None
    engine_restarts: int | None
    classes: dict[RequestClass, Figures]
    samples: list[Sample]


def spread(values: Iterable[float | None]) -> SampledSpread | None:
    if not (measured := [value for value in values if value is not None]):
        return None
    p50, p95, p99 = percentiles(measured, 50, 95, 99)
    too_few = [name for name, needed in SAMPLES_NEEDED.items() if len(measured) < needed]
    return SampledSpread(samples=len(measured), p50=p50, p95=p95, p99=p99, too_few=too_few)


def goodput(samples: Sequence[Sample], targets: ClassTargets) -> float:
    """Return the share of requests that completed within their class's latency targets."""
    return sum(sample.meets(targets[sample.request_class]) for sample in samples) / len(samples)


def peak_streams(samples: Iterable[Sample]) -> int:
    edges = sorted(
        edge
        for sample in samples
        if sample.completed and sample.ttft_s is not None
        # A start sorts before an end at the same moment, so a reply of one chunk still counts.
        for edge in ((sample.sent_s + sample.ttft_s, -1), (sample.sent_s + sample.completion_s, 1))
    )
    return max(itertools.accumulate(-change for _, change in edges), default=0)


def fairness(shares: Sequence[float]) -> float | None:
    """Return Jain's fairness index: 1 when all shares are equal, 1/n when one has everything."""
    if len(shares) < 2 or not any(shares):
        return None
    return sum(shares) ** 2 / (len(shares) * sum(share**2 for share in shares))


def _total(counts: Iterable[int | None]) -> int | None:
    listed = list(counts)
    return None if None in listed else sum(filter(None, listed))


def summarize(samples: Sequence[Sample], targets: ClassTargets, window_s: float) -> Figures:
    completed = [sample for sample in samples if sample.completed]
    outcomes = [sample.outcome for sample in samples]
    output_tokens = _total(sample.output_tokens for sample in completed)
    prompt_tokens = _total(sample.prompt_tokens for sample in completed)
    return Figures(
        requests=len(samples),
        completed=len(completed),
        rejected=outcomes.count("rejected"),
        timed_out=outcomes.count("timed_out"),
        failed=outcomes.count("failed"),
        stopped_early=sum(sample.finish_reason != "length" for sample in completed),
        window_s=window_s,
        goodput=goodput(samples, targets),
        output_tokens=output_tokens,
        prompt_tokens=prompt_tokens,
        cached_tokens=_total(sample.cached_tokens for sample in completed),
        output_tokens_per_s=None if output_tokens is None else output_tokens / window_s,
        prompt_tokens_per_s=None if prompt_tokens is None else prompt_tokens / window_s,
        ttft_s=spread(sample.ttft_s for sample in completed),
        tpot_s=spread(sample.tpot_s for sample in completed),
        itl_s=spread(gap for sample in completed for gap in sample.itl_s),
        longest_pause_s=spread(sample.longest_pause_s for sample in completed),
        queue_s=spread(sample.queue_s for sample in completed),
        completion_s=spread(sample.completion_s for sample in completed),
        pauses=_total(sample.pauses for sample in completed),
    )


def measure(
    samples: Sequence[Sample], concurrency: int, targets: ClassTargets, peaks: Peaks | None = None
) -> Measurement:
    """Summarize a run, overall and by class. All rates are over the whole run, so the classes add up."""
    peaks = peaks or Peaks()
    began_s = min(sample.sent_s for sample in samples)
    window_s = max(sample.sent_s + sample.completion_s for sample in samples) - began_s
    classes = {}
    for name in REQUEST_CLASSES:
        if theirs := [sample for sample in samples if sample.request_class == name]:
            classes[name] = summarize(theirs, targets, window_s)
            classes[name].peak_kv_tokens = peaks.kv_tokens_by_class.get(name)
    return Measurement(
        **dict(summarize(samples, targets, window_s), peak_kv_tokens=peaks.kv_tokens),
        concurrency=concurrency,
        peak_streams=peak_streams(samples),
        fairness=fairness([figures.goodput for figures in classes.values()]),
        pool_tokens=peaks.pool_tokens,
        peak_ram_bytes=peaks.ram_bytes,
        peak_vram_bytes=peaks.vram_bytes,
        least_free_ram_bytes=peaks.least_free_ram_bytes,
        least_free_vram_bytes=peaks.least_free_vram_bytes,
        engine_restarts=peaks.restarts,
        classes=classes,
        samples=list(samples),
    )
