"""Fill every slot to its context limit at once. Loading proves nothing: scratch memory grows with depth."""

from homeserve.config.settings import ClassSettings, Settings
from homeserve.loadgen.metrics import Measurement
from homeserve.loadgen.plan import LoadPlan
from homeserve.loadgen.speed import ServerSpeed
from homeserve.loadgen.workload import WORST_CASE, load_workload
from homeserve.sizing.cache import CELL_PADDING
from homeserve.tuning.result import CandidateLimits, WorstCase
from homeserve.tuning.rules import Rules
from homeserve.values.text import format_bytes

SHORTEST_CONTEXT_TOKENS = 512
TIMEOUT_S = 86_400.0
"""No limit in effect: the daemon's own hang detection ends a stuck run."""
_FULL = 0.97
_STEP_DOWN = 0.75


def unhurried(settings: Settings) -> Settings:
    """Full steps, which need the most scratch memory, and nothing that would end or pause a reply early."""
    return settings.changed(
        {
            "batching": "continuous",
            "scheduling.step_aim_s": None,
            "swapping.least_stay_s": 0,
            "limits.reply_tokens": None,
            "limits.queue_wait_s": TIMEOUT_S,
            "limits.queue_length": max(settings.limits.queue_length, settings.limits.slots),
            "classes.document": ClassSettings(priority=settings.classes["document"].priority),
        }
    )


def plan_worst_case(limits: CandidateLimits, speed: ServerSpeed) -> LoadPlan:
    return LoadPlan(load_workload(WORST_CASE), speed, limits.slots, 1.0, limits.context, limits.step_tokens)


def judge_worst_case(limits: CandidateLimits, measured: Measurement, rules: Rules) -> WorstCase:
    run = WorstCase(limits=limits, outcome="inconclusive", reason="", measurement=measured)
    held = [(sample.prompt_tokens or 0) + (sample.output_tokens or 0) for sample in measured.samples]
    missed = [sample for sample in measured.samples if not sample.completed]
    if findings := list(rules.memory(measured)):
        run.outcome, run.reason = "failed", findings[0][1]
    elif missed:
        run.outcome = "inconclusive" if missed[0].outcome == "rejected" else "failed"
        run.reason = f"A full request did not complete: {missed[0].error}"
    elif min(held) < limits.context * _FULL:
        run.reason = f"One conversation reached only {min(held):,} of {limits.context:,} tokens."
    elif measured.peak_streams < limits.slots:
        run.reason = f"Only {measured.peak_streams} of {limits.slots} slots were full at the same time."
    else:
        peaks = (("VRAM", measured.peak_vram_bytes), ("RAM", measured.peak_ram_bytes))
        used = " and ".join(f"{format_bytes(peak)} of {name}" for name, peak in peaks if peak)
        run.outcome = "passed"
        run.reason = (
            f"With every slot full at once, the peak was {used}." if used else "Every slot was full at once."
        )
        run.full_prompt_s = max(sample.ttft_s or 0 for sample in measured.samples) / limits.slots
    return run


def shorter(limits: CandidateLimits) -> CandidateLimits | None:
    tokens = int(limits.context * _STEP_DOWN) // CELL_PADDING * CELL_PADDING
    return limits.with_context(tokens) if tokens >= SHORTEST_CONTEXT_TOKENS else None
