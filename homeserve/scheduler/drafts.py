"""How many tokens to draft: whatever promises the most tokens a second, which is often none."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from homeserve.scheduler.costs import StepCosts
from homeserve.scheduler.plan import Draft, MemoryTraits, Plan
from homeserve.scheduler.request import Request
from homeserve.values.engine import EngineParams

LEAST_ODDS = 0.1
"""A token that is less likely than this to be accepted is never drafted."""
_LEAST_GAIN = 1.04  # below this the gain is within the error of both the odds and the costs
_CHECKING_SHARE = 0.01  # of the time, given up for steps without drafts
_BACKLOG_STEPS = 16  # a source's catching up serves the steps after this one too


class Offer(NamedTuple):
    """What one source could draft for one request."""

    source: str
    odds: Sequence[float]
    """For each token, the chance that it and all before it are accepted."""
    token_s: float = 0.0
    """To draft each token. Requests draft side by side, so the longest draft pays for all."""
    backlog_s: float = 0.0
    """To read what it has not yet seen of the request."""


class _Candidate(NamedTuple):
    """One request's rows beyond its first: tokens that its grammar forced, then a draft."""

    forced: int
    offer: Offer

    @property
    def gains(self) -> list[float]:
        return [1.0] * self.forced + list(self.offer.odds)


_NO_OFFER = Offer("", ())


class Drafting:
    def __init__(
        self,
        params: EngineParams,
        traits: MemoryTraits,
        costs: StepCosts,
        offers: Callable[[Request], Sequence[Offer]],
    ) -> None:
        self._params = params
        self._traits = traits
        self._costs = costs
        self._offers = offers
        self._unchecked_s = math.inf

    def extend(
        self, plan: Plan, decoding: list[Request], paces: list[float | None], limit_s: float, spare_cells: int
    ) -> None:
        """Lengthen a plan of one decode for each request, if that pays and keeps everyone on target."""
        most = min(self._params.outputs, self._params.step_tokens) - len(decoding)
        if not self._params.draft_rows or (most := min(most, spare_cells)) <= 0:
            return
        offers = [self._usable_offers(request) for request in decoding]
        if not any(offers) and all(request.owed == 1 for request in decoding):
            self._unchecked_s = 0.0
            return
        plain_s, plain = plan.expected_s, plan.shape
        best_rate, best = _LEAST_GAIN * len(decoding) / plain_s, None
        for candidates in _mixes(decoding, offers):
            gains = [candidate.gains for candidate in candidates]
            for extra in self._lengths(candidates, most):
                passes = len(set(extra)) if self._traits.recurrent else 1
                rows = plain.rows + sum(extra)
                drafts = [max(count - each.forced, 0) for count, each in zip(extra, candidates, strict=True)]
                shape = plain._replace(rows=rows, outputs=plain.rows + sum(drafts), passes=passes)
                used = [(count, each.offer) for count, each in zip(drafts, candidates, strict=True) if count]
                step_s = self._costs.predict(shape) + max((n * offer.token_s for n, offer in used), default=0)
                backlog_s = sum(offer.backlog_s for _, offer in used)
                tokens = [1 + sum(gain[:count]) for gain, count in zip(gains, extra, strict=True)]
                rate = sum(tokens) / (step_s + backlog_s / _BACKLOG_STEPS)
                if rate > best_rate and _on_target(tokens, paces, step_s + backlog_s, plain_s, limit_s):
                    best_rate, best = rate, (candidates, extra, shape, step_s + backlog_s)
        # Only a plain step shows what a plain step costs. Without any, drafts could lose for ever, unnoticed.
        if not best or _CHECKING_SHARE * self._unchecked_s > plain_s - len(decoding) / best_rate:
            self._unchecked_s = 0.0
        else:
            candidates, extra, plan.shape, plan.expected_s = best
            self._unchecked_s += plan.expected_s
            for index, (request, each, count) in enumerate(zip(decoding, candidates, extra, strict=True)):
                plan.chunks[index] = request.chunk(1 + min(count, each.forced))
                if count > each.forced:
                    plan.drafts[request.job.id] = Draft(each.offer.source, count - each.forced)

    def _usable_offers(self, request: Request) -> list[Offer]:
        """Cut to what the memory could take back, and to what the reply has room for."""
        room = min(
            self._traits.rollback_tokens + 1 - request.owed, request.limit_tokens - len(request.tokens) - 1
        )
        if room <= 0 or not request.job.drafts:
            return []
        cut = (o._replace(odds=[p for p in o.odds[:room] if p >= LEAST_ODDS]) for o in self._offers(request))
        return [offer for offer in cut if offer.odds]

    def _lengths(self, candidates: list[_Candidate], most: int) -> Iterator[list[int]]:
        """Extra rows for each request: the likeliest row first, then the likeliest two, and so on.

        Recurrent memory can undo the drafts of one pass only, so there they all end at one length.
        """
        gains = [candidate.gains for candidate in candidates]
        if self._traits.recurrent:
            for length in range(1, max(map(len, gains)) + 1):
                extra = [length if len(each.gains) >= length else each.forced for each in candidates]
                if sum(extra) <= most:
                    yield extra
            return
        extra = [0] * len(gains)
        for _, index in sorted((-gain, index) for index, each in enumerate(gains) for gain in each)[:most]:
            extra[index] += 1
            yield extra.copy()


def _mixes(decoding: list[Request], offers: list[list[Offer]]) -> Iterator[list[_Candidate]]:
    """Each request's best free offer; and then, if a model would draft, each one's best of all."""

    def best(choices: list[Offer]) -> Offer:
        return max(choices, key=lambda offer: sum(offer.odds[:4]), default=_NO_OFFER)

    free = [best([offer for offer in each if not offer.token_s]) for each in offers]
    dear = [best(each) for each in offers]
    for mix in (free, dear) if dear != free else (free,):
        yield [_Candidate(request.owed - 1, offer) for request, offer in zip(decoding, mix, strict=True)]


def _on_target(
    tokens: list[float], paces: list[float | None], step_s: float, plain_s: float, limit_s: float
) -> bool:
    """Nobody's pause passes the limit, and nobody falls below their pace, unless they were already there."""
    keeps_pace = (
        not pace or count / step_s >= min(pace, 1 / plain_s)
        for count, pace in zip(tokens, paces, strict=True)
    )
    return step_s <= limit_s and all(keeps_pace)
