"""What an engine has done, gathered from its workers' reports for `/status` and the metrics."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import NamedTuple

from homeserve.kinds.request import OpenRequest
from homeserve.kinds.text.protocol import Report, Usage
from homeserve.scheduler.plan import Advanced, Paused
from homeserve.values.engine import EngineParams
from homeserve.values.jobs import RequestClass
from homeserve.values.status import EngineTotals, PoolView, SlotWork, StepView

_RECENT_STEPS = 200


class _RecentStep(NamedTuple):
    """A cheap record of a step. It is turned into a `StepView` only on demand."""

    number: int
    duration_s: float
    work: list[tuple[Advanced, RequestClass]]

    def view(self) -> StepView:
        work = [
            SlotWork(
                slot=each.slot,
                request_id=each.request_id,
                request_class=request_class,
                phase=each.phase,
                tokens=each.rows,
                computed_tokens=each.computed_tokens,
            )
            for each, request_class in self.work
        ]
        return StepView(number=self.number, duration_s=self.duration_s, work=work)


class Statistics:
    def __init__(self, params: EngineParams) -> None:
        self._params = params
        self._steps: deque[_RecentStep] = deque(maxlen=_RECENT_STEPS)
        self._counts: Counter[str] = Counter()
        self._busy_s = self._native_s = 0.0
        self._usage = Usage()

    def record(self, report: Report, open_requests: Mapping[str, OpenRequest]) -> None:
        self._usage = report.usage
        counts, work = self._counts, []
        for change in report.changes:
            if isinstance(change, Paused):
                counts["pauses"] += 1
            elif isinstance(change, Advanced) and (request := open_requests.get(change.request_id)):
                work.append((change, request.request_class))
                counts["prompt_tokens"] += change.rows if change.phase == "prefill" else 0
                counts["output_tokens"] += len(change.tokens)
                counts["drafted_tokens"] += change.drafted
                counts["accepted_tokens"] += change.accepted
        if step := report.step:
            counts["steps"] += 1
            counts["steps_over_target"] += step.over_target
            self._busy_s += step.duration_s
            self._native_s += step.native_s
            self._steps.append(_RecentStep(counts["steps"], step.duration_s, work))

    def forget_usage(self, host_bytes: int = 0) -> None:
        self._usage = Usage(host_bytes=host_bytes)

    def pool(self) -> PoolView:
        usage = self._usage
        return PoolView(
            active_tokens=usage.active_cells,
            cached_tokens=usage.used_cells - usage.active_cells,
            free_tokens=self._params.pool_tokens - usage.used_cells,
            host_bytes=usage.host_bytes,
            host_limit_bytes=self._params.host_cache_bytes,
        )

    def totals(self, restarts: int) -> EngineTotals:
        return EngineTotals(**self._counts, restarts=restarts, busy_s=self._busy_s, native_s=self._native_s)

    def steps(self) -> list[StepView]:
        return [step.view() for step in self._steps]
