"""Search over many plans: the largest context or pool that fits, and the grid of slots by context."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from homeserve.config.settings import Settings
from homeserve.sizing.budget import MemoryPlan
from homeserve.sizing.cache import CELL_PADDING, round_up
from homeserve.sizing.planner import Planner

GRID_SLOTS = (1, 2, 4, 8)
_GRID_CONTEXTS = tuple(2**power for power in range(10, 18))
_GRID_COLUMNS = 7
_POOL_STEP_TOKENS = 1024
_UNKNOWN_TRAINED_TOKENS = 131_072


class PictureEncoding(IntEnum):
    """Where pictures are encoded, from worst to best.

    A plan falls back to a worse one in order to fit, so a search for the largest limits is told the worst
    that it may accept.
    """

    OFF = 0
    ON_CPU = 1
    ON_CARD = 2

    @classmethod
    def of(cls, plan: MemoryPlan) -> "PictureEncoding":
        vision = plan.params.vision
        return cls.OFF if vision is None else cls.ON_CARD if vision.placement.gpu else cls.ON_CPU


def last_that(candidates: range, holds: Callable[[int], bool]) -> int | None:
    """Bisect for the last candidate that `holds`. It must hold up to some point, and never after."""
    end = bisect_left(candidates, True, key=lambda candidate: not holds(candidate))
    return candidates[end - 1] if end else None


def plan_for(
    planner: Planner, settings: Settings, slots: int, context_tokens: int, pool_tokens: int | None = None
) -> MemoryPlan:
    """Plan these limits, with the rest as in `settings`. Without `pool_tokens`, every slot gets a context."""
    limits = {"limits.slots": slots, "limits.context": context_tokens, "limits.pool": pool_tokens}
    return planner.plan(settings.changed(limits))


def largest_context(
    planner: Planner,
    settings: Settings,
    slots: int,
    at_most_tokens: int | None = None,
    *,
    alone: bool = False,
    pictures: PictureEncoding = PictureEncoding.OFF,
    drafter: bool = False,
) -> int | None:
    """Find the longest context that all `slots` can hold at once, or None if not even 256 tokens fit.

    With `alone`, the pool holds only one such context. With `drafter`, a plan must also have room for one.
    The result is the trained length, `at_most_tokens`, or a multiple of 256 below both.
    """
    ceiling = planner.shape.trained_tokens or _UNKNOWN_TRAINED_TOKENS
    ceiling = min(ceiling, at_most_tokens or ceiling)

    def fits(tokens: int) -> bool:
        plan = plan_for(planner, settings, slots, tokens, max(tokens, CELL_PADDING) if alone else None)
        return plan.fits and PictureEncoding.of(plan) >= pictures and plan.params.has_drafter >= drafter

    return ceiling if fits(ceiling) else last_that(range(CELL_PADDING, ceiling, CELL_PADDING), fits)


def largest_pool(
    planner: Planner,
    settings: Settings,
    slots: int,
    context_tokens: int,
    at_most: int,
    pictures: PictureEncoding,
) -> int:
    """Find the largest pool, of one context or more, that costs no spares, speculation or expert cache."""

    def kept(pool_tokens: int) -> tuple[object, ...]:
        plan = plan_for(planner, settings, slots, context_tokens, pool_tokens)
        params = plan.params
        fits = plan.fits and PictureEncoding.of(plan) >= pictures
        drafts = params.draft_rows, params.rollback_tokens
        return fits, params.has_drafter, params.sequences, *drafts, params.expert_cache_bytes

    least = max(context_tokens, min(at_most, CELL_PADDING))
    if not (at_least := kept(least))[0] or at_most <= least:
        return least

    def affordable(pool_tokens: int) -> bool:
        return kept(pool_tokens) >= at_least

    steps = range(round_up(least, _POOL_STEP_TOKENS), at_most, _POOL_STEP_TOKENS)
    return at_most if affordable(at_most) else last_that(steps, affordable) or least


@dataclass(frozen=True, slots=True)
class GridRow:
    slots: int
    plans: tuple[MemoryPlan, ...]
    largest_context_tokens: int | None
    """The longest context that fits. None if none does, or if a reading is missing."""


def grid(planner: Planner, settings: Settings, slots: Sequence[int] = GRID_SLOTS) -> list[GridRow]:
    trained = planner.shape.trained_tokens or _UNKNOWN_TRAINED_TOKENS
    shorter = [tokens for tokens in _GRID_CONTEXTS if tokens < trained]
    contexts = [*shorter[1 - _GRID_COLUMNS :], trained]
    # Under `auto` the expert cache would fill the card in every cell.
    settings = settings.changed({"gpu.expert_cache_bytes": settings.gpu.expert_cache_bytes or 0})
    rows = []
    for count in slots:
        plans = tuple(plan_for(planner, settings, count, tokens) for tokens in contexts)
        rows.append(
            GridRow(count, plans, largest_context(planner, settings, count) if plans[0].checked else None)
        )
    return rows
