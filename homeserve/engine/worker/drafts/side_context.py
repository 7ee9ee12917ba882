"""Draft with a second llama.cpp context that sees only the last few hundred tokens of each request.

It stays out of the ledger: it catches up from the request's tokens when, and only when, it is asked to draft.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from homeserve.engine.native.context import Context
from homeserve.engine.worker.drafts.source import Acceptance
from homeserve.engine.worker.sampling import Logits
from homeserve.scheduler.costs import StepCosts, StepShape
from homeserve.scheduler.drafts import Offer
from homeserve.scheduler.plan import Chunk
from homeserve.scheduler.request import Request
from homeserve.values.geometry import SIDE_STEP_TOKENS, SIDE_TOKENS, Geometry

_MOST_TOKENS = 7
_PRIOR = 0.9  # hopeful, so that it is tried
_HOPE = 0.02  # how much an offer that was declined counts as one that went as hoped


@dataclass(slots=True)
class Place:
    """The request's tokens from `first` to `end` lie in the sequence of its slot."""

    request: Request
    slot: int
    first: int = 0
    end: int = 0
    guess: list[int] = field(default_factory=list)
    acceptance: Acceptance = field(default_factory=Acceptance)


class SideContext:
    """Each slot has a second sequence for its drafts, so that no kind of memory ever has to roll back."""

    name: str

    def __init__(self, context: Context, geometry: Geometry) -> None:
        self._context = context
        self._slots = geometry.slots
        self._places: dict[str, Place] = {}
        self._holders: dict[int, Place] = {}
        self._costs = self._measure()

    def offer(self, request: Request) -> Offer | None:
        place = self._places[request.job.id] = self._places.get(request.job.id) or Place(
            request, request.slot
        )
        acceptance = place.acceptance
        if not place.guess:
            acceptance.record(0, _PRIOR, _PRIOR, _HOPE)
        for at, (guessed, token) in enumerate(zip(place.guess, request.tokens[place.end :], strict=False)):
            acceptance.record(min(at, 1), _PRIOR, guessed == token)
            if guessed != token:
                break
        place.guess = []
        if not (backlog := len(request.tokens) - self._resume_at(place)[1]):
            return None
        first = acceptance.chance(0, _PRIOR)
        odds = [first * acceptance.chance(1, first) ** at for at in range(_MOST_TOKENS)]
        token_s = self._costs.predict(StepShape(1, 1))
        return Offer(self.name, odds, token_s, max(self._costs.predict(StepShape(backlog, 1)) - token_s, 0))

    def draft(self, wanted: dict[str, int]) -> dict[str, list[int]]:
        places = [self._places[request_id] for request_id in wanted]
        for place in places:
            self._catch_up(place)
        guessing, depth = places, 0
        while guessing:
            # The first round reads each request's last token, and the others each read the last guess.
            chunks = [self._last_token(place, depth) for place in guessing]
            for place, rows in zip(guessing, self._compute(chunks, guessing), strict=True):
                place.guess.append(int(rows[0].argmax()))
                if not depth:
                    place.end += 1
                    self._context.share(place.slot, self._slots + place.slot)
            guessing = [place for place in guessing if len(place.guess) < wanted[place.request.job.id]]
            depth += 1
        for place in places:
            self._context.trim(self._slots + place.slot, 0)
        return {place.request.job.id: place.guess for place in places}

    def forget(self, request_id: str) -> None:
        self._places.pop(request_id, None)

    def _earliest(self, request: Request) -> int:
        """The first of its tokens that this source is able to read."""
        return blocks[-1].end if (blocks := request.job.prompt.blocks) else 0

    def _decode(self, chunks: list[Chunk], places: Sequence[Place]) -> list[Logits]:
        """`places` is empty for the steps that only measure."""
        return self._context.compute(chunks)

    def _resume_at(self, place: Place) -> tuple[int, int]:
        """Where its sequence will begin, and the next token to read: afresh if it has fallen far behind."""
        request, length = place.request, len(place.request.tokens)
        afresh = max(length - SIDE_STEP_TOKENS, self._earliest(request))
        kept = self._holders.get(request.slot) is place and place.slot == request.slot and place.end >= afresh
        return (
            (place.first, place.end)
            if kept and length - place.first < SIDE_TOKENS - _MOST_TOKENS
            else (afresh, afresh)
        )

    def _catch_up(self, place: Place) -> None:
        """Read all but the request's last token."""
        request = place.request
        place.first, place.end = self._resume_at(place)
        place.slot, self._holders[request.slot] = request.slot, place
        if place.first == place.end:
            self._context.trim(place.slot, 0)
        if tokens := request.tokens[place.end : -1]:
            self._compute([Chunk(request.job.id, place.slot, place.end - place.first, tokens, 0)], [place])
            place.end += len(tokens)

    def _last_token(self, place: Place, depth: int) -> Chunk:
        request = place.request
        sequence, token = (
            (self._slots + place.slot, place.guess[-1]) if depth else (place.slot, request.tokens[-1])
        )
        return Chunk(request.job.id, sequence, len(request.tokens) - 1 + depth - place.first, [token], 1)

    def _compute(self, chunks: list[Chunk], places: Sequence[Place]) -> list[Logits]:
        began_s = time.monotonic()
        logits = self._decode(chunks, places)
        rows = sum(len(chunk.tokens) for chunk in chunks)
        self._costs.observe(
            StepShape(rows, sum(chunk.outputs for chunk in chunks)), time.monotonic() - began_s
        )
        return logits

    def _measure(self) -> StepCosts:
        def step_s(rows: int) -> float:
            began_s = time.monotonic()
            self._decode([Chunk("", 0, 0, [0] * rows, 1)], ())
            self._context.trim(0, 0)
            return time.monotonic() - began_s

        rows = 2 * (_MOST_TOKENS + 1)
        one_s, many_s = (min(step_s(size) for _ in range(2)) for size in (1, rows))
        return StepCosts(one_s, max(many_s - one_s, many_s / rows) / rows)
