"""Speculative decoding: choose the draft lengths that maximise expected tokens a second, often zero."""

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
_CHECKING_SHARE = 0.01  # share of time given up to steps without drafts, to keep their cost measured
_BACKLOG_STEPS = 16  # a draft source's catch-up cost is spread over this many steps


class Offer(NamedTuple):
    """The draft that one source (a lookup or a draft model) could make for one request."""

    source: str
    odds: Sequence[float]
    """For each token, the chance that it and all before it are accepted."""
    token_s: float = 0.0
    """Time to draft one token. Requests are drafted in parallel, so only the longest draft counts."""
    backlog_s: float = 0.0
    """Time that the source needs first, to read the request's tokens that it has not yet seen."""


class _Candidate(NamedTuple):
    """The extra rows that a request could add to a step: grammar-forced tokens, then a draft."""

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
        """Add forced and drafted tokens to a decode-only plan, if that is faster and meets all targets."""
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
        # Run a step without drafts now and then. Otherwise its cost goes stale, and hides drafts that lose.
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
        """The request's offers, cut to what the memory can roll back and the reply has room for."""
        room = min(
            self._traits.rollback_tokens + 1 - request.owed, request.limit_tokens - len(request.tokens) - 1
        )
        if room <= 0 or not request.job.drafts:
            return []
        cut = (o._replace(odds=[p for p in o.odds[:room] if p >= LEAST_ODDS]) for o in self._offers(request))
        return [offer for offer in cut if offer.odds]

    def _lengths(self, candidates: list[_Candidate], most: int) -> Iterator[list[int]]:
        """Yield ever longer choices of extra rows per request, adding the likeliest row each time.

        Recurrent memory can roll back only one forward pass, so there all drafts get the same length.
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
    """Yield one offer per request: first the best that cost no time, then the best of all if different."""

    def best(choices: list[Offer]) -> Offer:
        return max(choices, key=lambda offer: sum(offer.odds[:4]), default=_NO_OFFER)

    free = [best([offer for offer in each if not offer.token_s]) for each in offers]
    paid = [best(each) for each in offers]
    for mix in (free, paid) if paid != free else (free,):
        yield [_Candidate(request.owed - 1, offer) for request, offer in zip(decoding, mix, strict=True)]


def _on_target(
    tokens: list[float], paces: list[float | None], step_s: float, plain_s: float, limit_s: float
) -> bool:
    """Whether the step stays within the pause limit, and drafting slows no reply below its pace."""
    keeps_pace = (
        not pace or count / step_s >= min(pace, 1 / plain_s)
        for count, pace in zip(tokens, paces, strict=True)
    )
    return step_s <= limit_s and all(keeps_pace)
