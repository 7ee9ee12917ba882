"""`replay --url`: measure a server that we cannot configure. Every level runs, and nothing is recommended."""

from contextlib import nullcontext
from dataclasses import replace

from homeserve.config.settings import Settings
from homeserve.loadgen.plan import make_plan
from homeserve.loadgen.server import Server
from homeserve.loadgen.speed import measure_speed
from homeserve.loadgen.watch import LocalProcess
from homeserve.tuning.caveats import describe_batching, describe_caveats
from homeserve.tuning.objective import ReplayOptions, load_objective
from homeserve.tuning.progress import OnProgress, ProgressTracker
from homeserve.tuning.result import ReplayResult
from homeserve.tuning.rules import StopRules
from homeserve.tuning.sweep import ConcurrencySweep


class RemoteReplay:
    """Runs the sweep on a given server. If `run` is cancelled, `result` keeps the finished levels."""

    def __init__(
        self,
        server: Server,
        settings: Settings,
        options: ReplayOptions,
        on_progress: OnProgress | None = None,
    ) -> None:
        objective = load_objective(settings.profile)
        self._server = server
        self._options = options
        self._rules = StopRules(objective, settings.classes, headroom_bytes=0)
        self._on_progress = on_progress
        self.result = ReplayResult(
            quick=options.quick,
            model=server.model,
            url=server.address,
            profile=settings.profile,
            targets=settings.classes,
            workload=options.played,
            noise=objective.least_gain,
        )

    async def run(self) -> ReplayResult:
        result, tracker = self.result, ProgressTracker(self._on_progress)
        try:
            async with self._server:
                await self._play_levels(tracker)
        finally:
            result.elapsed_s = tracker.elapsed_s
            result.notes += [*describe_batching(result), *describe_caveats(result)]
        return result

    async def _play_levels(self, tracker: ProgressTracker) -> None:
        server, options, result = self._server, self._options, self.result
        async with tracker.stage(f"Measuring the speed of {server.address}"):
            await server.connect()
            status = await server.status()
            context = options.context_tokens or (status.context if status else None)
            speed = await measure_speed(server, (context or 0) // 2 if options.workload.fills_context else 0)
        result.model = server.model
        if status:
            result.machine = status.hardware
            result.settings = status.model_dump(
                include={"batching", "slots", "context", "pool_tokens", "step_tokens"}
            )
        # With scripted arrivals the levels differ only in their slots, which we cannot set on this server.
        levels = options.levels[:1] if options.workload.arrivals == "scripted" else options.levels
        budget_s = max(options.budget_s / 4, options.budget_s - tracker.elapsed_s)
        plan = make_plan(
            options.workload, speed, levels, budget_s, context_tokens=context, quick=options.quick
        )
        plan = replace(plan, step_tokens=status.step_tokens) if status else plan
        sweep = ConcurrencySweep(
            result, self._rules, plan, tracker, lambda *_: nullcontext((server, LocalProcess()))
        )
        await sweep.run(levels, stops=lambda _: False, static_baselines="none")
