"""The whole replay on this box: measure its speed, climb the levels, recommend limits, and prove them."""

import contextlib
from collections.abc import AsyncIterator, Sequence

from homeserve.config.settings import Settings
from homeserve.loadgen.plan import LoadPlan, make_plan
from homeserve.loadgen.server import Server
from homeserve.loadgen.speed import ServerSpeed, measure_speed, warm_up
from homeserve.loadgen.watch import LocalProcess
from homeserve.tuning import recommend, worst_case
from homeserve.tuning.capacity import BoxCapacity
from homeserve.tuning.climb import Batching, Climb
from homeserve.tuning.further_models import fill_further_models
from homeserve.tuning.launcher import Launcher, StartError, private_daemon
from homeserve.tuning.objective import load_objective
from homeserve.tuning.options import ReplayOptions
from homeserve.tuning.progress import OnProgress, Timekeeper
from homeserve.tuning.result import CandidateLimits, Fit, Recommendation, ReplayResult, WorstCase
from homeserve.tuning.rules import Rules
from homeserve.values.errors import HomeserveError
from homeserve.values.text import counted, format_forecast

_PROBE_CONTEXT_TOKENS = 4096
_WORTH_REPEATING_S = 30.0
"""A worst case this short may fail to overlap just because the box hiccuped while it was being sent."""


class Tuning:
    """Call `measure`, `prove`, or both; the model must be on this machine by then.

    Cancel the task to stop either: no process is left, and `result` keeps every level that had finished, with
    a recommendation from those. `result` is up to date whenever `on_progress` is called.
    """

    def __init__(
        self,
        box: BoxCapacity,
        options: ReplayOptions,
        on_progress: OnProgress | None = None,
        launch: Launcher = private_daemon,
    ) -> None:
        settings = box.settings
        self._box = box
        self._options = options
        self._on_progress = on_progress
        self._launch = launch
        self._objective = load_objective(settings.profile)
        self._rules = Rules(self._objective, settings.classes, settings.memory.headroom_bytes)
        self._time: Timekeeper  # a new one for each `measure` and `prove`
        self._speed: ServerSpeed | None = None
        self._start_s = 0.0
        self.result = ReplayResult(
            quick=options.quick,
            model=box.model.name,
            machine=box.machine,
            settings=box.describe(),
            profile=settings.profile,
            targets=settings.classes,
            workload=options.played,
            noise=self._objective.least_gain,
        )
        self.result.fits = [self._fit(slots) for slots in options.levels]
        if self.result.fits[0].limits is None:
            raise box.refusal(1)

    async def run(self) -> ReplayResult:
        await self.measure()
        if self.result.recommendation and not self._options.quick:
            await self.prove(self.result.recommendation.limits)
        return self.result

    async def measure(self) -> ReplayResult:
        """Raises HomeserveError if not even one slot can be served."""
        async with self._timed():
            try:
                await self._climb(await self._measure_speed())
            finally:
                self.result.notes += recommend.describe_caveats(self.result)
                level = recommend.choose_level(self.result, self._objective)
                self.result.recommendation = self._explain(level.limits) if level and level.limits else None
        if self.result.recommendation is None:
            stop = self.result.stopped_by
            raise HomeserveError(
                f"Not even one slot could be served. {stop.reason if stop else ''} Try `homeserve doctor`."
            )
        return self.result

    def choose(self, slots: int, context_tokens: int | None = None) -> Recommendation:
        """Other limits, measured or not, with what they cost among the reasons. Raises if they cannot fit."""
        fit = self.result.fit(slots) or self._fit(slots)
        if fit.limits is None or (
            context_tokens and not self._box.estimate(fit.limits.with_context(context_tokens)).fits
        ):
            raise self._box.refusal(slots, context_tokens) if context_tokens else self._box.refusal(slots)
        stop = self.result.stopped_by
        if stop and stop.rule == "out_of_memory" and slots >= stop.concurrency and context_tokens is None:
            raise HomeserveError(f"{counted(stop.concurrency, 'slot')} did not fit. {stop.reason}")
        return self._explain(fit.limits.with_context(context_tokens) if context_tokens else fit.limits)

    def worst_case_s(self, limits: CandidateLimits) -> float | None:
        """None until the box's speed has been measured."""
        if self._speed is None:
            return None
        return self._start_s + worst_case.plan_worst_case(limits, self._speed).expected_s(limits.slots)

    async def prove(self, limits: CandidateLimits) -> Recommendation:
        """Shortens the context, and then takes fewer slots, until the worst case passes. Check `proven`."""
        self.result.recommendation = self._explain(limits)
        async with self._timed():
            if self._speed is None or self._options.quick:  # only a long probe sizes a full prompt closely
                await self._measure_speed(deep=True)
            trying: CandidateLimits | None = limits
            while trying:
                run = await self._run_worst_case(trying)
                if run.outcome == "inconclusive" and (self.worst_case_s(trying) or 0) < _WORTH_REPEATING_S:
                    run = await self._run_worst_case(trying)
                self.result.worst_cases.append(run)
                if run.outcome == "failed":
                    trying = worst_case.shorter(trying) or self._next_lower(trying.slots)
                self.result.recommendation = self._explain(trying or run.limits)
                if run.outcome != "failed":
                    break
        return self.result.recommendation

    @contextlib.asynccontextmanager
    async def _timed(self) -> AsyncIterator[None]:
        self._time = Timekeeper(self._on_progress)
        try:
            yield
        finally:
            self.result.elapsed_s += self._time.elapsed_s

    def _fit(self, slots: int) -> Fit:
        step_tokens = self._box.settings.limits.step_tokens
        if self._speed:
            step_tokens = recommend.choose_step_tokens(self._objective, self._speed, step_tokens)
        wanted = self._options.context_tokens or self._objective.context_tokens
        fit = self._box.fit(slots, step_tokens, wanted, self._options.pool_tokens)
        if self._speed and fit.limits:
            fit.full_prompt_s = self._speed.reading_s(fit.limits.context)
        return fit

    def _next_lower(self, slots: int) -> CandidateLimits | None:
        return next((fit.limits for fit in reversed(self.result.fits) if fit.slots < slots), None)

    def _explain(self, limits: CandidateLimits) -> Recommendation:
        explained = recommend.recommend(self.result, self._objective, limits, self._speed)
        last = next((run for run in reversed(self.result.worst_cases) if run.limits == limits), None)
        if last and last.outcome == "passed":
            return explained.model_copy(update={"proven": True, "proof": self._box.proof(limits)})
        return explained

    @contextlib.asynccontextmanager
    async def _serving(
        self, settings: Settings, timeout_s: float, *, with_further_models: bool = False
    ) -> AsyncIterator[tuple[Server, LocalProcess]]:
        settings = settings if with_further_models else settings.for_model(None)
        async with self._launch(settings) as daemon, Server(daemon.url, timeout_s=timeout_s) as server:
            if settings.models:
                await fill_further_models(daemon.url)
            yield server, LocalProcess(daemon.pid, self._box.planner.card_names)

    async def _measure_speed(self, deep: bool = False) -> ServerSpeed:
        alone = self.result.fits[0].limits
        assert alone is not None
        limits = alone.with_context(min(alone.context, _PROBE_CONTEXT_TOKENS))
        deep_tokens = int(limits.context * 0.8) if deep or not self._options.quick else 0
        began_s = self._time.elapsed_s
        async with (
            self._time.stage("Loading the model and measuring its speed"),
            self._serving(self._box.settings_for(limits), self._options.timeout_s) as (server, _),
        ):
            self._start_s = self._time.elapsed_s - began_s
            self._speed = await measure_speed(server, deep_tokens)
        return self._speed

    def _playable(self) -> list[CandidateLimits]:
        """The levels up to the first whose context would be too short to be worth its slots."""
        first, *others = (fit.limits for fit in self.result.fits)
        assert first is not None
        least = 0 if self._options.all_levels else min(self._objective.least_context_tokens, first.context)
        return [first, *(limits for limits in others if limits and limits.context >= least)]

    def _plan(
        self, speed: ServerSpeed, candidates: Sequence[CandidateLimits], statics: Sequence[int]
    ) -> LoadPlan:
        options, plays = self._options, [*(limits.slots for limits in candidates), *statics]
        left_s = options.budget_s - self._time.elapsed_s - len(plays) * self._start_s
        budget_s, context = max(left_s, options.budget_s / 4), candidates[-1].context
        return make_plan(
            options.workload, speed, plays, budget_s, context_tokens=context, quick=options.quick
        )

    async def _climb(self, speed: ServerSpeed) -> None:
        result = self.result
        result.fits = [self._fit(slots) for slots in self._options.levels]
        result.depth_measured = speed.depth_s is not None
        candidates = self._playable()
        slots = [limits.slots for limits in candidates]
        plan = self._plan(speed, candidates, slots)
        # A quick replay that is short of time spends it on longer requests, and has one static baseline.
        one_static = self._options.quick and plan.scale < 1
        if one_static:
            plan = self._plan(speed, candidates, slots[-1:])
        # With the same arrivals at every level, a missed target is a reason for more slots and not for fewer.
        all_levels = self._options.all_levels or plan.workload.arrivals == "scripted"
        climb = Climb(result, self._rules, plan, self._time, self._server_for, self._start_s)
        await climb.run(
            slots, lambda breach: self._rules.stops(breach, all_levels), "last" if one_static else "each"
        )

    @contextlib.asynccontextmanager
    async def _server_for(self, level: int, batching: Batching) -> AsyncIterator[tuple[Server, LocalProcess]]:
        fit = self.result.fit(level)
        assert fit and fit.limits
        settings = self._box.settings_for(fit.limits).changed({"batching": batching})
        async with self._serving(settings, self._options.timeout_s) as (server, process):
            try:
                await warm_up(server)
            except HomeserveError as error:
                raise StartError(str(error)) from None
            yield server, process

    async def _run_worst_case(self, limits: CandidateLimits) -> WorstCase:
        assert self._speed is not None
        settings = worst_case.unhurried(self._box.settings_for(limits))
        plan, expected_s = worst_case.plan_worst_case(limits, self._speed), self.worst_case_s(limits) or 0
        try:
            async with (
                self._time.stage(
                    f"Worst case: {limits}, about {format_forecast(expected_s)}", limits.slots, expected_s
                ),
                self._serving(settings, worst_case.TIMEOUT_S, with_further_models=True) as (server, process),
            ):
                measured = await plan.play(server, limits.slots, settings.classes, process, self._time.count)
        except StartError as error:
            return WorstCase(limits=limits, outcome="failed", reason=str(error))
        return worst_case.judge_worst_case(limits, measured, self._rules)
