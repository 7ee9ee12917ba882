"""What steps cost on this box, learned from those that a replay has run."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from homeserve.scheduler.costs import StepCosts, StepShape
from homeserve.scheduler.plan import Chunk, MemoryTraits
from homeserve.values.status import StepView

_LESSONS = 1000
"""The steps that the cost model is trained on: enough for it to settle, at 0.1 ms each."""


class _TimedStep(NamedTuple):
    shape: StepShape
    duration_s: float
    play: int


class MeasuredCosts(StepCosts):
    """The scheduler's cost model, trained on a replay's steps and then frozen.

    That model discounts stalls, which people do wait for. So its predictions are scaled, for each size of
    step, until they add up to the measured time.
    """

    def __init__(self, plays: Sequence[Sequence[StepView]], traits: MemoryTraits) -> None:
        """Train on the steps of each run in `plays`. At least one run must have steps."""
        steps = [
            _TimedStep(_shape(step, traits), step.duration_s, number)
            for number, play in enumerate(plays)
            for step in play
            if step.work
        ]
        few, many = min(steps), max(steps)
        super().__init__(few.duration_s, many.duration_s / many.shape.rows / 2)
        self._usual_scale, self._scales = 1.0, dict[int, float]()
        # Weight the sample towards long steps, or the many decode steps would swamp the few prefills.
        for step in random.Random(0).choices(steps, [step.duration_s**0.5 for step in steps], k=_LESSONS):
            super().observe(step.shape, step.duration_s)

        sizes = defaultdict(list)
        for step in steps:
            sizes[_size(step.shape)].append(step)
        scales = {size: self._surprise(alike) for size, alike in sizes.items()}
        self._usual_scale, self._scales = self._surprise(steps), scales

        shared = [step for alike in sizes.values() if alike[0].play != alike[-1].play for step in alike]
        surprises = [self._surprise(s for s in shared if s.play == play) for play in {s.play for s in shared}]
        self.unsteadiness = max(surprises, default=1) / min(surprises, default=1) - 1
        """How much slower the box was in its slowest run than in its fastest, for steps of the same size."""

    def predict(self, shape: StepShape) -> float:
        return self._scales.get(_size(shape), self._usual_scale) * super().predict(shape)

    def observe(self, shape: StepShape, duration_s: float) -> None:
        """Do nothing, since the model must not learn from simulated steps."""

    def _surprise(self, steps: Iterable[_TimedStep]) -> float:
        times_s = [(step.duration_s, self.predict(step.shape)) for step in steps]
        return sum(measured_s for measured_s, _ in times_s) / sum(expected_s for _, expected_s in times_s)


def _size(shape: StepShape) -> int:
    """Return a step's size class: its rows, rounded up to a power of two above 8."""
    return shape.rows if shape.rows <= 8 else 1 << (shape.rows - 1).bit_length()


def _shape(step: StepView, traits: MemoryTraits) -> StepShape:
    chunks = [
        Chunk("", 0, max(0, each.computed_tokens - each.tokens), [0] * each.tokens, each.phase == "decode")
        for each in step.work
    ]
    return traits.shape_of(chunks)
