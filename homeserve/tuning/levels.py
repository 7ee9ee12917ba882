"""Enter plans and measurements into a result, the same way for our own daemons and for any other server."""

from homeserve.loadgen.metrics import Measurement
from homeserve.loadgen.plan import LoadPlan
from homeserve.tuning.result import Candidate, Level, ReplayResult
from homeserve.tuning.rules import Rules


def stage_name(plan: LoadPlan, level: int) -> str:
    if plan.workload.arrivals == "timed":
        return f"{plan.rate_per_s(level) * 60:.0f} a minute"
    return f"{level} at once" if plan.workload.arrivals != "scripted" else f"Level {level}"


def note_plan(result: ReplayResult, plan: LoadPlan) -> None:
    result.workload.scale = plan.scale
    if plan.workload.arrivals == "timed":
        result.workload.rate_per_minute = plan.rate_per_s(1) * 60


def add_level(
    result: ReplayResult, rules: Rules, measured: Measurement, limits: Candidate | None = None
) -> Level:
    # Scripted arrivals are the same at every level, and so is their throughput.
    previous = result.levels[-1] if result.levels and result.workload.arrivals != "scripted" else None
    alone = (result.levels[0] if result.levels else measured).output_tokens_per_s
    gain = (
        measured.output_tokens_per_s / alone if alone and measured.output_tokens_per_s is not None else None
    )
    level = Level(
        **dict(measured), limits=limits, gain=gain, breaches=rules.judge(measured, previous, result.noise)
    )
    result.levels.append(level)
    return level
