"""Choose a request's next token.

llama.cpp's own chain makes the choice, from a shortlist: copying a whole vocabulary into its format would
cost several times more than finding the best tokens here.
"""

import ctypes
import math
import weakref
from collections import Counter, deque
from collections.abc import Sequence

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from homeserve.engine.native.grammar import GrammarConstraint
from homeserve.engine.native.library import Pointer
from homeserve.engine.worker.loop import Logits, SamplingError
from homeserve.values.jobs import Job, Sampling

_REPEAT_WINDOW_TOKENS = 64
_GREEDY_TEMPERATURE = 1e-4  # dividing by much less would overflow
_LANES = 1024
_LOWEST_LOGIT = np.finfo(np.float32).min


class Sampler:
    """All of a request's sampling state. It lies outside the context, so a pause does not touch it."""

    def __init__(
        self, job: Job, end_tokens: Sequence[int], constraint: GrammarConstraint | None = None
    ) -> None:
        settings = self._settings = job.sampling
        self._constraint = constraint
        self._greedy = settings.temperature < _GREEDY_TEMPERATURE or settings.top_k == 1
        self._chain = _Chain(settings)
        self._recent = deque(job.prompt.tokens[-_REPEAT_WINDOW_TOKENS:], _REPEAT_WINDOW_TOKENS)
        self._counts: Counter[int] = Counter()
        bias = dict(settings.logit_bias)
        self._biased, self._bias = np.array(list(bias), np.intp), np.array(list(bias.values()), np.float32)
        # A finished grammar allows nothing but an end.
        self._banned = end_tokens if settings.ignore_eos and not constraint else ()

    def sample(self, logits: Logits) -> int:
        """Overwrites `logits`."""
        self._adjust(logits)
        token = int(logits.argmax())
        if not math.isfinite(logits[token]):
            raise SamplingError(
                "no token is possible: all are ruled out, or the model's output is not a number"
            )
        if not self._greedy:
            token = self._chain.draw(logits, _shortlist(logits, self._settings.top_k))
        self._recent.append(token)
        self._counts[token] += 1
        if self._constraint:
            self._constraint.accept(token)
        return token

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


class _Chain:
    """Top-k, top-p, min-p, temperature and a seeded draw, in llama-server's order."""

    def __init__(self, settings: Sampling) -> None:
        any_seed = llama_cpp.LLAMA_DEFAULT_SEED
        self._chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._chain)
        for link in (
            llama_cpp.llama_sampler_init_top_k(min(settings.top_k, 2**31 - 1)),
            llama_cpp.llama_sampler_init_top_p(settings.top_p, 1),
            llama_cpp.llama_sampler_init_min_p(settings.min_p, 1),
            llama_cpp.llama_sampler_init_temp(settings.temperature),
            llama_cpp.llama_sampler_init_dist(
                any_seed if settings.seed is None else settings.seed % any_seed
            ),
        ):
            llama_cpp.llama_sampler_chain_add(self._chain, link)
        self._candidates: Pointer = llama_cpp.llama_token_data_array()
        self._reference = ctypes.pointer(self._candidates)
        self._reserve(0)

    def draw(self, logits: Logits, tokens: NDArray[np.intp] | None) -> int:
        """From `tokens`, or from them all."""
        size = len(logits if tokens is None else tokens)
        if size > len(self._ids):
            self._reserve(size)
        self._ids[:size] = self._counting[:size] if tokens is None else tokens
        self._logits[:size] = logits if tokens is None else logits[tokens]
        candidates = self._candidates
        candidates.size, candidates.sorted = size, False
        llama_cpp.llama_sampler_apply(self._chain, self._reference)
        return int(self._ids[candidates.selected])

    def _reserve(self, size: int) -> None:
        rows = np.zeros(size, [("id", np.int32), ("logit", np.float32), ("p", np.float32)])
        self._ids, self._logits, self._counting = rows["id"], rows["logit"], np.arange(size, dtype=np.int32)
        self._candidates.data = rows.ctypes.data_as(llama_cpp.llama_token_data_p)


def _shortlist(logits: Logits, count: int) -> NDArray[np.intp] | None:
    """A few tokens that include the best `count`, or None where narrowing down would not pay.

    Deal the logits into lanes: the best tokens all lie in the lanes with the best maxima.
    """
    rows = len(logits) // _LANES
    if rows < 2 or not 0 < count <= _LANES // 4:
        return None
    grid = logits[: rows * _LANES].reshape(rows, _LANES)
    maxima = grid.max(axis=0)
    lanes = maxima.argpartition(-count)[-count:]
    floor = max(maxima[lanes[0]], _LOWEST_LOGIT)
    row, lane = (grid[:, lanes] >= floor).nonzero()
    [rest] = (logits[rows * _LANES :] >= floor).nonzero()
    return np.concatenate((row * _LANES + lanes[lane], rest + rows * _LANES))
