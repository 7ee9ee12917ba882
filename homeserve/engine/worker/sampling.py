"""Choose a request's next token.

The choice depends only on the logits, the reply so far and the seed. So neither a pause, nor a draft, nor a
new worker that is handed the reply so far, can change it.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from homeserve.values.jobs import Job, Sampling

Logits = NDArray[np.float32]
Tokens = NDArray[np.intp]

_GREEDY_TEMPERATURE = 1e-3  # dividing by less only risks an overflow
_LANES = 1024
_LOWEST_LOGIT = np.finfo(np.float32).min
_NEGLIGIBLE_LOGITS = 30.0  # this far below the best, a whole vocabulary together is never drawn
_MIXERS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)  # SplitMix64's
_MASK = 2**64 - 1


class SamplingError(Exception):
    """This request cannot go on. The others can."""


class Constraint(Protocol):
    """One reply's place in its grammar. Its methods may raise SamplingError."""

    def mask(self, logits: Logits) -> None: ...

    def accept(self, token: int) -> None: ...

    def forced_token(self) -> int | None:
        """The next token, if only one is allowed."""

    def count_allowed(self, tokens: list[int]) -> int:
        """How many of these could come next, in this order."""


class Sampler:
    """All of a request's sampling state. It lies outside the context, so a pause does not touch it."""

    def __init__(self, job: Job, end_tokens: Sequence[int], constraint: Constraint | None = None) -> None:
        settings = self._settings = job.sampling
        self._constraint = constraint
        self._greedy = settings.temperature < _GREEDY_TEMPERATURE or settings.top_k == 1
        self.logprobs = settings.logprobs
        self.constrained = constraint is not None
        self.forces = self.constrained and job.drafts and self.logprobs is None
        self._position = 0
        self._recent = deque(
            (token for token in job.prompt.tokens if token >= 0),
            None if settings.repeat_last_n < 0 else settings.repeat_last_n,
        )
        self._counts: Counter[int] = Counter()
        bias = dict(settings.logit_bias)
        self._biased, self._bias = np.array(list(bias), np.intp), np.array(list(bias.values()), np.float32)
        # A finished grammar allows nothing but an end.
        self._banned = end_tokens if settings.ignore_eos and not job.grammar else ()
        for token in job.reply:
            self._accept(token)

    def sample(self, logits: Logits) -> int:
        """Overwrites `logits`."""
        self._adjust(logits)
        token = int(logits.argmax())
        if not math.isfinite(logits[token]):
            raise SamplingError(
                "no token is possible: all are ruled out, or the model's output is not a number"
            )
        if not self._greedy:
            tokens = _candidates(logits, float(logits[token]), self._settings)
            token = self._draw(logits, _typical(logits, tokens, self._settings.typical_p))
        self._accept(token)
        return token

    def forced(self, most: int) -> Iterator[int]:
        """Take the tokens that need no logits, because the grammar allows no other."""
        while most and self._constraint and (token := self._constraint.forced_token()) is not None:
            self._accept(token)
            yield token
            most -= 1

    def count_allowed(self, draft: list[int]) -> int:
        return self._constraint.count_allowed(draft) if self._constraint else len(draft)

    def _accept(self, token: int) -> None:
        self._position += 1
        self._recent.append(token)
        self._counts[token] += 1
        if self._constraint:
            self._constraint.accept(token)

    def _adjust(self, logits: Logits) -> None:
        settings = self._settings
        if settings.logit_bias:
            logits[self._biased] += self._bias
        for token in self._banned:
            logits[token] = -math.inf
        if settings.repeat_penalty != 1:
            recent = list(set(self._recent))
            seen = logits[recent]
            logits[recent] = np.where(
                seen > 0, seen / settings.repeat_penalty, seen * settings.repeat_penalty
            )
        if self._counts and (settings.presence_penalty or settings.frequency_penalty):
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= settings.presence_penalty + settings.frequency_penalty * counts
        if self._constraint:
            self._constraint.mask(logits)

    def _draw(self, logits: Logits, tokens: Tokens) -> int:
        """Gumbel-max, with each token's noise a hash of the seed, the position and the token.

        Rounding then changes the winner only in a near tie. Along a cumulative sum it would move every token.
        """
        if len(tokens) == 1:
            return int(tokens[0])
        key = _mix(_mix(self._settings.seed or 0) + self._position)
        bits = (tokens.astype(np.uint64) + key) * _MIXERS[0]
        for mixer in _MIXERS[1:]:
            bits = (bits ^ (bits >> 30)) * mixer
        noise = np.log(-np.log(((bits >> 12) + 0.5) * 2.0**-52))
        return int(tokens[(logits[tokens] / self._settings.temperature - noise).argmax()])


def _mix(number: int) -> int:
    for mixer in _MIXERS:
        number = ((number ^ (number >> 31)) + 1) * mixer & _MASK
    return number


def _candidates(logits: Logits, best: float, settings: Sampling) -> Tokens:
    """Top-k, then top-p, then min-p, all before the temperature: llama-server's order."""
    margin = (
        -math.log(settings.min_p) if settings.min_p else _NEGLIGIBLE_LOGITS * max(settings.temperature, 1)
    )
    if 0 < settings.top_k < len(logits):
        tokens = top_tokens(logits, settings.top_k)
    else:
        [tokens] = (logits >= best - margin).nonzero()
        if settings.top_p == 1:
            return tokens
        tokens = tokens[(-logits[tokens]).argsort()]
    below_best = best - logits[tokens]
    count = int(below_best.searchsorted(margin, "right"))
    if settings.top_p < 1 and count > 1:
        mass = np.exp(-below_best).cumsum()
        whole = mass[-1] if 0 < settings.top_k < len(logits) else np.exp(logits - best).sum()
        count = min(count, int(mass.searchsorted(settings.top_p * whole)) + 1)
    return tokens[:count]


def _typical(logits: Logits, tokens: Tokens, share: float) -> Tokens:
    """Those whose surprise is nearest the average, up to this share of the probability."""
    if share >= 1:
        return tokens
    logprobs = log_softmax(logits[tokens])
    order = np.abs(logprobs - np.exp(logprobs) @ logprobs).argsort()
    return tokens[order[: int(np.exp(logprobs[order]).cumsum().searchsorted(share)) + 1]]


def log_softmax(logits: Logits) -> Logits:
    shifted = logits - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()), np.float32)


def top_tokens(logits: Logits, count: int) -> Tokens:
    """The best `count` tokens, best first, for a fraction of what partitioning a vocabulary costs.

    Deal the logits into lanes: the best tokens all lie in the lanes with the best maxima.
    """
    rows = len(logits) // _LANES
    if rows < 2 or count > _LANES // 4:
        tokens = logits.argpartition(-count)[-count:]
    else:
        grid = logits[: rows * _LANES].reshape(rows, _LANES)
        maxima = grid.max(axis=0)
        lanes = maxima.argpartition(-count)[-count:]
        floor = max(maxima[lanes[0]], _LOWEST_LOGIT)
        row, lane = (grid[:, lanes] >= floor).nonzero()
        [rest] = (logits[rows * _LANES :] >= floor).nonzero()
        tokens = np.concatenate((row * _LANES + lanes[lane], rest + rows * _LANES))
    return tokens[(-logits[tokens]).argsort()[:count]]
