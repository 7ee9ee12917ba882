"""Draft with a second llama.cpp context. Each pass drafts one token for every request."""

import itertools
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from homeserve.kinds.text.worker.drafts.hidden_rows import HiddenRows
from homeserve.kinds.text.worker.drafts.source import Acceptance
from homeserve.llama.native.context import Context, Rows
from homeserve.scheduler.costs import StepCosts, StepShape
from homeserve.scheduler.drafts import Offer
from homeserve.scheduler.plan import Chunk
from homeserve.scheduler.request import Request
from homeserve.values.engine import EngineParams

MOST_TOKENS = 7
_PRIOR = 0.9  # the initial acceptance rate; optimistic, so that drafting gets tried
_DECLINED_WEIGHT = 0.04  # a declined offer counts this much as a success, so that drafting is tried again
_USUAL_TRIES = 300  # the overall acceptance rate averages about this many tokens, a few replies' worth
# First and later tokens have separate rates, as only the first is drafted from the model's own state.
_FIRST, _LATER = 0, 1


@dataclass(slots=True)
class _Guess:
    """A request's latest draft, and the acceptance rate of its earlier ones."""

    request: Request
    usual: Acceptance
    """The acceptance rate of all requests together."""
    start: int = 0
    """How many tokens the request had when the draft was made."""
    tokens: list[int] = field(default_factory=list)
    acceptance: Acceptance = field(default_factory=Acceptance)

    def chance(self, kind: int) -> float:
        """Average the overall acceptance rate with this request's own, which alone is too noisy."""
        usual = self.usual.chance(kind, _PRIOR)
        return (usual + self.acceptance.chance(kind, usual)) / 2

    def learn(self) -> None:
        """Update the acceptance rates by comparing the draft with what the model went on to write."""
        if not self.tokens:
            self.acceptance.record(_FIRST, self.chance(_FIRST), 1, _DECLINED_WEIGHT)
        written = self.request.tokens[self.start : self.start + len(self.tokens)]
        for at, (guessed, token) in enumerate(zip(self.tokens, written, strict=False)):
            kind = _LATER if at else _FIRST
            for acceptance in (self.usual, self.acceptance):
                acceptance.record(kind, self.usual.chance(kind, _PRIOR), guessed == token)
            if guessed != token:
                break
        self.tokens = []


class Drafter(ABC):
    """The base of the draft model and the heads. A subclass supplies the inputs of each pass.

    A head reads each token together with the hidden row of the token before it. That row comes from the
    model for a real token, and from the head's own last pass for a drafted one.
    """

    name: str
    hidden: HiddenRows | None = None
    """The model's hidden states that a head reads. None for a drafter that reads only tokens."""

    def __init__(self, context: Context, params: EngineParams) -> None:
        self._context = context
        self._guesses: dict[str, _Guess] = {}
        self._usual = Acceptance(_USUAL_TRIES)
        self._unobserved: tuple[StepShape, float] | None = None
        self._costs = self._measure(params.side())
        self._batch_size = 1

    def offer(self, request: Request) -> Offer | None:
        if not (guess := self._guesses.get(request.job.id)):
            guess = self._guesses[request.job.id] = _Guess(request, self._usual)
        guess.learn()
        if not (backlog := self._backlog_tokens(request)):
            return None
        first, later = guess.chance(_FIRST), guess.chance(_LATER)
        rows = self._batch_size
        token_s = self._costs.predict(StepShape(rows, rows))
        backlog_s = max(self._costs.predict(StepShape(rows + backlog - 1, rows)) - token_s, 0)
        return Offer(self.name, [first * later**at for at in range(MOST_TOKENS)], token_s, backlog_s)

    def draft(self, wanted: dict[str, int]) -> dict[str, list[int]]:
        # Since the offer, the step's operations may have replaced the hidden rows that it counted on.
        guesses = [self._guesses[key] for key in wanted if self._backlog_tokens(self._guesses[key].request)]
        for guess in guesses:
            guess.start, guess.tokens = len(guess.request.tokens), []
        drafts = {guess.request.job.id: guess.tokens for guess in guesses}
        self._batch_size = len(wanted)
        chunks, hidden = self._first_pass([guess.request for guess in guesses]) if guesses else ([], None)
        while chunks:
            tokens = self._timed_pass(chunks, hidden)
            following, last_rows = [], []
            ends = itertools.accumulate(len(chunk.tokens) for chunk in chunks)
            for chunk, token, end in zip(chunks, tokens, ends, strict=True):
                drafts[chunk.request_id].append(token)
                if len(drafts[chunk.request_id]) < wanted[chunk.request_id]:
                    following.append(self._chunk_after(chunk, token))
                    last_rows.append(end - 1)
            if self.hidden and following:
                hidden = self._context.hidden_rows(last_rows[-1] + 1)[last_rows]
            chunks = following
        return drafts

    def forget(self, request_id: str) -> None:
        self._guesses.pop(request_id, None)

    @abstractmethod
    def _backlog_tokens(self, request: Request) -> int:
        """How many of the request's tokens it must read before it can guess; 0 if it cannot guess now."""

    @abstractmethod
    def _first_pass(self, requests: list[Request]) -> tuple[list[Chunk], Rows | None]:
        """Return a chunk for each request that ends with its last token, and the chunks' hidden rows."""

    @abstractmethod
    def _chunk_after(self, chunk: Chunk, token: int) -> Chunk:
        """Return the next pass's chunk, which reads the token drafted from `chunk`."""

    def _launch(self, chunks: list[Chunk], hidden: Rows | None) -> None:
        self._context.launch(chunks, hidden)

    def _likeliest(self, logits: Rows) -> int:
        return int(logits.argmax())

    def _timed_pass(self, chunks: list[Chunk], hidden: Rows | None) -> list[int]:
        """Run and time one pass. Return the likeliest token after each chunk that has outputs."""
        began_s = time.monotonic()
        self._launch(chunks, hidden)
        if self._unobserved:  # update the costs with the last pass while the device computes this one
            self._costs.observe(*self._unobserved)
        tokens = [self._likeliest(rows[-1]) for rows in self._context.wait(chunks) if len(rows)]
        shape = StepShape(sum(len(chunk.tokens) for chunk in chunks), len(tokens))
        self._unobserved = shape, time.monotonic() - began_s
        return tokens

    def _blank_rows(self, count: int) -> Rows | None:
        """Hidden rows for a pass that is only measured."""
        return np.zeros((count, self._context.width), np.float32) if self.hidden else None

    def _measure(self, side: EngineParams) -> StepCosts:
        """Measure the cost of a pass. On a GPU, first run each size, so that its kernels get compiled."""

        def pass_s(rows: int) -> float:
            chunks, hidden = [Chunk("", 0, 0, [0] * rows, 1)], self._blank_rows(rows)
            began_s = time.monotonic()
            self._launch(chunks, hidden)
            self._context.wait(chunks)
            self._context.trim(0, 0)
            return time.monotonic() - began_s

        if side.placement.offloads:
            for size in (*range(2, MOST_TOKENS + 2), side.step_tokens):
                pass_s(size)
        rows = 2 * (MOST_TOKENS + 1)
        one_s, many_s = (min(pass_s(size) for _ in range(2)) for size in (1, rows))
        return StepCosts(one_s, max(many_s - one_s, many_s / rows) / rows)
