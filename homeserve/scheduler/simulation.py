"""Run the real scheduler on abstract steps, in each of which every running request gains one token."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from homeserve.scheduler.costs import StepCosts
from homeserve.scheduler.plan import MemoryTraits, Result, Sampled
from homeserve.scheduler.policy import Policy
from homeserve.scheduler.scheduler import Scheduler
from homeserve.values.engine import EngineParams
from homeserve.values.jobs import Job, Owner, Prompt, Token


@dataclass(frozen=True, slots=True)
class Schedule:
    slots: list[list[int | None]]
    """For each slot and step, the index of the request in it."""

    @property
    def steps(self) -> int:
        return len(self.slots[0])

    @property
    def utilization(self) -> float:
        used = sum(request is not None for slot in self.slots for request in slot)
        return used / (len(self.slots) * self.steps)


def simulate(lengths: Sequence[int], slots: int, policy: Policy) -> Schedule:
    """Schedule replies of these lengths in tokens, which all arrive at the start and in this order."""
    context = max(lengths) + 1
    params = EngineParams(slots, context, pool_tokens=slots * context, sequences=slots)
    ticks = itertools.count()
    scheduler = Scheduler(params, policy, MemoryTraits(), StepCosts(1e-6, 1e-6), (), lambda: next(ticks))
    for index, length in enumerate(lengths):
        scheduler.submit(Job(str(index), Prompt((0,)), Owner(""), max_tokens=length))

    schedule = Schedule([[] for _ in range(slots)])
    while scheduler.waiting or scheduler.running:
        plan = scheduler.plan()
        if plan.chunks:
            occupants = {request.slot: int(request.job.id) for request in scheduler.running}
            for slot, steps in enumerate(schedule.slots):
                steps.append(occupants.get(slot))
        scheduler.apply(
            plan, Result(1e-6, {chunk.request_id: Sampled([Token(0, b"")]) for chunk in plan.chunks})
        )
    return schedule
