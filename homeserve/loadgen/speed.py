"""Measure a server's prefill and decode speeds, and how it counts tokens, with a few probe requests."""

import math
import secrets
from dataclasses import dataclass, replace
from typing import Self

from homeserve.loadgen.sample import PlannedRequest, Sample
from homeserve.loadgen.script import LEAST_REPLY_TOKENS
from homeserve.loadgen.server import Server
from homeserve.loadgen.text import TokenEstimator, prose
from homeserve.values.errors import HomeserveError

_SHORT_CHARACTERS = 12
_LONG_CHARACTERS = 600
_DEEP_S, _QUICK_DEEP_S = 8.0, 3.0
_CLOSE_ESTIMATE_TOKENS = 800
"""A prompt this long measures characters per token to within 1%, which filling a context needs."""
_DEEPER = 4
"""How many times longer the deep probe is than the one it is compared with. Half of this is the least."""


@dataclass(frozen=True, slots=True)
class ServerSpeed:
    estimator: TokenEstimator
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    overhead_s: float = 0.0
    """The fixed wait for a first token, which even the shortest request has."""
    depth_s: float | None = None
    """The cost of attention: a prompt of n tokens takes `depth_s` × n² longer. None if not measured."""

    def prefill_s(self, tokens: int) -> float:
        return self.overhead_s + tokens / self.prefill_tokens_per_s + (self.depth_s or 0) * tokens**2

    def readable_tokens(self, within_s: float) -> int:
        """Return the length of the longest prompt that can be prefilled in `within_s`."""
        token_s, left_s = 1 / self.prefill_tokens_per_s, max(0.0, within_s - self.overhead_s)
        return int(2 * left_s / (token_s + math.sqrt(token_s**2 + 4 * (self.depth_s or 0) * left_s)))

    def with_depth_cost(self, cost_ratio: float) -> Self:
        """Raise `depth_s` so that each earlier token adds at least `cost_ratio` of a token's time."""
        return replace(self, depth_s=max(self.depth_s or 0, cost_ratio / 2 / self.prefill_tokens_per_s))

    def request_s(self, prompt_tokens: int, reply_tokens: int) -> float:
        return self.prefill_s(prompt_tokens) + reply_tokens / self.decode_tokens_per_s


@dataclass(frozen=True, slots=True)
class _Probe:
    characters: int
    sample: Sample

    @classmethod
    async def send(cls, server: Server, characters: int, reply_tokens: int) -> "_Probe":
        text = prose(secrets.token_hex(), characters)  # never the same twice, or a cache would answer
        return cls(
            len(text), await server.send(PlannedRequest(({"role": "user", "content": text},), reply_tokens))
        )

    def require(self, server: Server) -> "_Probe":
        if not self.sample.completed:
            raise HomeserveError(
                f"{server.address} did not answer a short chat request: {self.sample.error} "
                "It must stream from /v1/chat/completions; check --url, --model and --api-key."
            )
        return self


def _estimator(short: _Probe, long: _Probe) -> TokenEstimator:
    few, many = short.sample.prompt_tokens, long.sample.prompt_tokens
    if not (few and many and many > few):
        return TokenEstimator()
    density = (long.characters - short.characters) / (many - few)
    return TokenEstimator(density, max(0, round(few - short.characters / density)))


async def warm_up(server: Server) -> None:
    """Send a first request, which may make the server load its model. Raise if it is not answered."""
    probe = await _Probe.send(server, _SHORT_CHARACTERS, 2)
    if probe.sample.status in (400, 422):  # strict servers refuse fields that they do not know
        server.knows_ignore_eos = False
        probe = await _Probe.send(server, _SHORT_CHARACTERS, 2)
    probe.require(server)


async def measure_speed(server: Server, deep_tokens: int = 0, *, quick: bool = False) -> ServerSpeed:
    """Probe the server's speed. With `deep_tokens`, also time a prompt of up to that length."""
    await warm_up(server)
    short = (await _Probe.send(server, _SHORT_CHARACTERS, LEAST_REPLY_TOKENS)).require(server)
    long = await _Probe.send(server, _LONG_CHARACTERS, 1)
    while long.sample.status == 400 and long.characters > 100:  # its context is small
        long = await _Probe.send(server, long.characters // 2, 1)
    speed = _speed(short, long.require(server))

    def affordable_characters() -> int:
        rate = speed.prefill_tokens_per_s
        tokens = _QUICK_DEEP_S * rate if quick else max(_DEEP_S * rate, _CLOSE_ESTIMATE_TOKENS)
        return round(min(deep_tokens, tokens) * speed.estimator.characters_per_token)

    if (
        affordable_characters() // _DEEPER > 2 * long.characters
    ):  # a GPU is at full speed only on long prompts
        longer = await _Probe.send(server, affordable_characters() // _DEEPER, 1)
        long = longer if longer.sample.completed else long
        speed = _speed(short, long)
    if affordable_characters() < long.characters * _DEEPER // 2:
        return speed
    deep = await _Probe.send(server, affordable_characters(), 1)
    if not deep.sample.completed:
        return speed
    estimator = _estimator(short, deep)
    few, many = (probe.characters / estimator.characters_per_token for probe in (long, deep))
    shallow_s, deep_token_s = (_token_s(probe, speed.overhead_s, estimator) for probe in (long, deep))
    depth_s = min(max(0.0, (deep_token_s - shallow_s) / (many - few)), deep_token_s / many / 2)
    rate = 1 / (deep_token_s - depth_s * many)
    return replace(speed, estimator=estimator, prefill_tokens_per_s=rate, depth_s=depth_s)


def _speed(short: _Probe, long: _Probe) -> ServerSpeed:
    estimator = _estimator(short, long)
    overhead_s = short.sample.ttft_s or short.sample.completion_s
    reply_s = short.sample.completion_s - overhead_s
    reply_token_s = short.sample.tpot_s or reply_s / max(1, len(short.sample.itl_s))
    prompt_token_s = _token_s(long, overhead_s, estimator)
    return ServerSpeed(estimator, 1 / prompt_token_s, 1 / max(reply_token_s, 1e-4), overhead_s)


def _token_s(probe: _Probe, overhead_s: float, estimator: TokenEstimator) -> float:
    """Return a probe's prefill time per token. At most half of its time is discounted as overhead."""
    whole_s = probe.sample.completion_s
    return max(whole_s - overhead_s, whole_s / 2) * estimator.characters_per_token / probe.characters
