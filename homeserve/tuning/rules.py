"""The stop rules of the sweep. Each finds something wrong with a level: memory, errors, latency or gain."""

from collections.abc import Iterator
from dataclasses import dataclass

from homeserve.loadgen.metrics import ClassTargets, Measurement
from homeserve.tuning.objective import Objective
from homeserve.tuning.result import MEMORY_RULES, Breach, Fit, Rule
from homeserve.values.text import counted, format_bytes, format_duration, format_rate

_HEADROOM_KEPT = 0.75
"""The share of the headroom that must stay free. The largest context leaves just all of it, give or take."""

BrokenRule = tuple[Rule, str]


def no_room_breach(fit: Fit) -> Breach:
    """Return the breach for a level that is skipped because too little context would fit."""
    room = f"a context of only {fit.limits.context:,} tokens" if fit.limits else "no context"
    return Breach(
        rule="memory_margin",
        concurrency=fit.slots,
        reason=f"With {fit.slots} slots there is room for {room}.",
    )


@dataclass(frozen=True, slots=True)
class StopRules:
    objective: Objective
    targets: ClassTargets
    headroom_bytes: int

    def judge(self, level: Measurement, previous: Measurement | None, noise: float) -> list[Breach]:
        """Return the rules that a level broke, the most serious first."""
        findings = [*self.memory(level), *self._errors(level), *self._times(level), *self._speed(level)]
        if previous:
            findings += self._gain(level, previous, noise)
        return [Breach(rule=rule, concurrency=level.concurrency, reason=reason) for rule, reason in findings]

    def stops(self, breach: Breach, all_levels: bool) -> bool:
        """Return whether a breach ends the sweep. Slowness does not, below the usual number of slots."""
        if breach.rule in MEMORY_RULES:
            return True
        if breach.rule != "errors" and breach.concurrency < self.objective.start_slots:
            return False
        return not all_levels

    def memory(self, level: Measurement) -> Iterator[BrokenRule]:
        if level.engine_restarts:
            cause = next((sample.error for sample in level.samples if sample.outcome == "failed"), "")
            yield "out_of_memory", f"The engine died under load, most likely out of memory. {cause}".strip()
        for name, free in (("VRAM", level.least_free_vram_bytes), ("RAM", level.least_free_ram_bytes)):
            if free is not None and free < self.headroom_bytes * _HEADROOM_KEPT:
                margin = format_bytes(self.headroom_bytes)
                yield "memory_margin", f"Free {name} fell to {format_bytes(free)}; the headroom is {margin}."

    def _errors(self, level: Measurement) -> Iterator[BrokenRule]:
        if missed := [sample for sample in level.samples if not sample.completed]:
            yield (
                "errors",
                f"{len(missed)} of {counted(level.requests, 'request')} did not complete: {missed[0].error}",
            )

    def _times(self, level: Measurement) -> Iterator[BrokenRule]:
        for name, figures in level.classes.items():
            targets = self.targets[name]
            checks: tuple[tuple[Rule, str, str, float | None], ...] = (
                ("first_token", "first token", "ttft_s", targets.first_token_s),
                ("p95_time", "completion time", "completion_s", targets.done_s),
                ("p95_time", "longest pause", "longest_pause_s", targets.pause_s),
            )
            for rule, label, field, target_s in checks:
                spread = getattr(figures, field)
                allowed_s = target_s and target_s * self.objective.target_slack
                if spread and allowed_s and spread.p95 > allowed_s:
                    measured = f"The p95 {label} of {name} requests was {format_duration(spread.p95)}"
                    yield rule, f"{measured}; the target is {allowed_s:g} s."

    def _speed(self, level: Measurement) -> Iterator[BrokenRule]:
        """Check that no reply was slower than reading speed, in the classes that have a pace target."""
        paces = [
            (1 / sample.tpot_s, sample.request_class)
            for sample in level.samples
            if sample.completed and sample.tpot_s and self.targets[sample.request_class].pace_tokens_per_s
        ]
        reading = self.objective.reading_tokens_per_s
        if paces and min(paces)[0] < reading:
            pace, name = min(paces)
            yield (
                "reading_speed",
                f"A {name} reply came at {format_rate(pace)} tokens/s; reading speed is {reading:g}.",
            )

    def _gain(self, level: Measurement, previous: Measurement, noise: float) -> Iterator[BrokenRule]:
        now, before = level.output_tokens_per_s, previous.output_tokens_per_s
        if now is not None and before and now <= before * (1 + noise):
            change = (
                f"{format_rate(before)} tokens/s at {previous.concurrency} "
                f"to {format_rate(now)} at {level.concurrency}"
            )
            yield "no_gain", f"Throughput went from {change}, no gain beyond the {noise:.0%} noise."
