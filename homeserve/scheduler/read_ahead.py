"""Plan the steps in which an idle engine reads the start of a chat's next turn."""

from homeserve.scheduler.cache import Cache
from homeserve.scheduler.costs import StepCosts
from homeserve.scheduler.plan import Chunk, MemoryTraits, Plan

# A new request must wait for a read-ahead step, so that lasts 30 ms, or 1.5 one-token steps if longer.
_STEP_S, _STEP_PASSES = 0.03, 1.5


def plan_reading_ahead(cache: Cache, traits: MemoryTraits, costs: StepCosts, step_tokens: int) -> Plan:
    """Plan one short idle step that prefills a chat's expected next prompt, or else an empty step."""
    if not (unread := cache.unread()):
        return Plan(cache.take_operations(), [])

    def plan_of(chunk: Chunk, tokens: int) -> Plan:
        chunks = [chunk._replace(tokens=chunk.tokens[:tokens])]
        shape = traits.shape_of(chunks, cache.used_cells, cache.moved_bytes)
        return Plan([], chunks, shape, costs.predict(shape))

    plans = [plan_of(unread, min(2**power, step_tokens)) for power in range(step_tokens.bit_length() + 1)]
    limit_s = max(_STEP_S, _STEP_PASSES * plans[0].expected_s)
    plan = next(plan for plan in reversed(plans) if plan.expected_s <= limit_s)
    cache.advance_unread(plan.chunks[0])
    plan.operations = cache.take_operations()
    return plan
