"""Choose a request's next token.

The choice depends only on the logits, the reply so far and the seed. So neither a pause, nor a draft, nor a
new worker that is handed the reply so far, can change it.
"""

import functools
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
_GROUP_TOKENS = 64
_NEGLIGIBLE_LOGITS = 30.0  # tokens this far below the best are in practice never drawn
_MIXERS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)  # SplitMix64's
_MASK = 2**64 - 1


class SamplingError(Exception):
    """Sampling failed for one request. The others in its batch go on."""


class Constraint(Protocol):
    """Limits the tokens that a reply may have next, as a grammar does. Any method may raise SamplingError."""

    def mask(self, logits: Logits) -> None: ...

    def accept(self, token: int) -> None: ...

    def forced_token(self) -> int | None:
        """The next token, if only one is allowed."""

    def count_allowed(self, tokens: list[int]) -> int:
        """How many of these could come next, in this order."""


class Sampler:
    """Samples one request's tokens. Its state is kept outside llama.cpp, so a pause does not touch it."""

    def __init__(
        self,
        job: Job,
        end_tokens: Sequence[int],
        constraint: Constraint | None = None,
        suppressed_tokens: Sequence[int] = (),
    ) -> None:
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
        ignored_ends = end_tokens if settings.ignore_eos and not job.grammar else ()
        self._banned = np.array([*suppressed_tokens, *ignored_ends], np.intp)
        for token in job.reply:
            self._accept(token)

    def sample(self, logits: Logits) -> int:
        """Choose the next token, and add it to the reply. Overwrites `logits`."""
        self._adjust(logits)
        settings = self._settings
        ranked = not self._greedy and 0 < settings.top_k < len(logits)
        top_k = top_tokens(logits, settings.top_k) if ranked else None
        token = int(logits.argmax() if top_k is None else top_k[0])
        if not math.isfinite(logits[token]):
            raise SamplingError(
                "no token is possible: all are ruled out, or the model's output is not a number"
            )
        if not self._greedy:
            tokens = _candidates(logits, float(logits[token]), top_k, settings)
            token = self._draw(logits, _typical(logits, tokens, settings.typical_p))
        self._accept(token)
        return token

    def forced(self, most: int) -> Iterator[int]:
        """Yield and accept up to `most` tokens that the grammar forces. They need no logits."""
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
        if len(self._banned):
            logits[self._banned] = -math.inf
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
        """Draw one of `tokens` by the Gumbel-max trick, with noise hashed from the seed, position and token.

        The logits' rounding varies with the batch. This way it changes the result only in a near tie. In a
        draw from a cumulative sum it would shift every token's interval.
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


def _candidates(logits: Logits, best: float, top_k: Tokens | None, settings: Sampling) -> Tokens:
    """Apply top-p and then min-p to the top-k tokens, or to all tokens. That is llama-server's order."""
    margin = (
        -math.log(settings.min_p) if settings.min_p else _NEGLIGIBLE_LOGITS * max(settings.temperature, 1)
    )
    if top_k is not None:
        tokens = top_k
    else:
        [tokens] = (logits >= best - margin).nonzero()
        if settings.top_p == 1:
            return tokens
        tokens = tokens[(-logits[tokens]).argsort()]
    below_best = best - logits[tokens]
    count = int(below_best.searchsorted(margin, "right"))
    if settings.top_p < 1 and count > 1:
        mass = np.exp(-below_best).cumsum()
        whole = mass[-1] if top_k is not None else np.exp(logits - best).sum()
        count = min(count, int(mass.searchsorted(settings.top_p * whole)) + 1)
    return tokens[:count]


def _typical(logits: Logits, tokens: Tokens, share: float) -> Tokens:
    """Typical sampling: keep the tokens whose surprise is nearest the average, up to `share` in all."""
    if share >= 1:
        return tokens
    logprobs = log_softmax(logits[tokens])
    order = np.abs(logprobs - np.exp(logprobs) @ logprobs).argsort()
    return tokens[order[: int(np.exp(logprobs[order]).cumsum().searchsorted(share)) + 1]]


def log_softmax(logits: Logits) -> Logits:
    shifted = logits - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()), np.float32)


def top_tokens(logits: Logits, count: int) -> Tokens:
    """The best `count` tokens, best first. A logit that is NaN counts as the best of all.

    The logits are split into small groups. The best tokens all lie in the groups with the largest maxima, so
    only those are partitioned, which is many times faster than partitioning all.
    """
    groups, offsets, left_over = _grouping(len(logits))
    if groups > count:
        maxima = logits[: groups * _GROUP_TOKENS].reshape(_GROUP_TOKENS, groups).max(axis=0)
        tokens: Tokens = np.concatenate(
            (offsets + maxima.argpartition(-count)[-count:], left_over), axis=None
        )
    else:
        tokens = np.arange(len(logits))
    tokens = tokens.take(logits.take(tokens).argpartition(-count)[-count:])
    return tokens.take(logits.take(tokens).argsort()[::-1])


@functools.cache
def _grouping(size: int) -> tuple[int, Tokens, Tokens]:
    """The number of groups, the indexes in the first group as a column, and the indexes left over."""
    groups = size // _GROUP_TOKENS
    return groups, groups * np.arange(_GROUP_TOKENS)[:, None], np.arange(groups * _GROUP_TOKENS, size)
