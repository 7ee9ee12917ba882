"""A few small requests that warm a server up and tell how it counts tokens and how fast it is."""

import secrets
from dataclasses import dataclass, replace

from homeserve.loadgen.sample import PlannedRequest, Sample
from homeserve.loadgen.server import Server
from homeserve.loadgen.text import TokenEstimator, prose
from homeserve.values.errors import HomeserveError

_SHORT_CHARACTERS = 12
_LONG_CHARACTERS = 1200
_REPLY_TOKENS = 16
_DEEP_TOKENS = 2048
_DEEP_S = 8.0


@dataclass(frozen=True, slots=True)
class ServerSpeed:
    estimator: TokenEstimator
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    overhead_s: float = 0.0
    """What even the shortest request waits for its first token."""
    depth_s: float | None = None
    """Reading n tokens takes this times n² longer than the plain rate says. None if it was not measured."""

    def reading_s(self, tokens: int) -> float:
        return self.overhead_s + tokens / self.prefill_tokens_per_s + (self.depth_s or 0) * tokens**2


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
    """The first request, which may make the server load its model. Raises if it cannot be answered."""
    probe = await _Probe.send(server, _SHORT_CHARACTERS, 2)
    if probe.sample.status in (400, 422):  # strict servers refuse fields that they do not know
        server.knows_ignore_eos = False
        probe = await _Probe.send(server, _SHORT_CHARACTERS, 2)
    probe.require(server)


async def measure_speed(server: Server, deep_tokens: int = 0) -> ServerSpeed:
    """With `deep_tokens`, also spend a few seconds on a prompt up to that long, to see what depth costs."""
    await warm_up(server)
    short = (await _Probe.send(server, _SHORT_CHARACTERS, _REPLY_TOKENS)).require(server)
    long = await _Probe.send(server, _LONG_CHARACTERS, 1)
    while long.sample.status == 400 and long.characters > 100:  # its context is small
        long = await _Probe.send(server, long.characters // 2, 1)
    estimator = _estimator(short, long.require(server))

    overhead_s = short.sample.ttft_s or short.sample.completion_s
    tokens = long.characters / estimator.characters_per_token
    # On a fast server the difference drowns in noise, so it never counts for less than half the whole.
    prompt_token_s = max(long.sample.completion_s - overhead_s, long.sample.completion_s / 2) / tokens
    reply_s = short.sample.completion_s - overhead_s
    reply_token_s = short.sample.tpot_s or reply_s / max(1, len(short.sample.itl_s))
    speed = ServerSpeed(estimator, 1 / prompt_token_s, 1 / max(reply_token_s, 1e-4), overhead_s)

    deep_tokens = min(deep_tokens, _DEEP_TOKENS, max(round(_DEEP_S / prompt_token_s), round(3 * tokens)))
    if deep_tokens < 2 * tokens:
        return speed
    deep = await _Probe.send(server, round(deep_tokens * estimator.characters_per_token), 1)
    if not deep.sample.completed:
        return speed
    slower_s = (deep.sample.completion_s - overhead_s) / deep_tokens - prompt_token_s
    depth_s = min(max(0.0, slower_s / (deep_tokens - tokens)), prompt_token_s / tokens / 2)
    shallow_rate = 1 / (prompt_token_s - depth_s * tokens)
    return replace(
        speed, estimator=_estimator(short, deep), prefill_tokens_per_s=shallow_rate, depth_s=depth_s
    )
