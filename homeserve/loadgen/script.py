"""Generate requests from a workload: first their lengths, then their text, and their arrival times."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from homeserve.loadgen.sample import PlannedRequest, WireMessage
from homeserve.loadgen.text import TokenEstimator
from homeserve.loadgen.workload import RequestTemplate, Workload
from homeserve.values.errors import UsageError

LEAST_REPLY_TOKENS = 16
"""No reply is shortened below this, since a shorter one has too few tokens to time its pace."""
_MESSAGE_TOKENS = 12
"""An upper guess at what a template adds for each further message."""
_USABLE_CONTEXT = 0.9
_FILLED_CONTEXT = 0.985
"""The share of a context to fill. Token estimates are off by about 1%, and too long a prompt is refused."""
_ASK_FOR_BREVITY = ". Answer in a few words."


@dataclass(frozen=True, slots=True)
class RequestShape:
    """The lengths and arrival time of one request, before it has any text."""

    kind: RequestTemplate
    conversation: int
    shared_tokens: int
    turns: tuple[tuple[int, int], ...]
    """The prompt and reply tokens of each turn so far. The last is this request's own."""
    at_s: float = 0.0

    @property
    def reply_tokens(self) -> int:
        return self.turns[-1][1]

    @property
    def new_tokens(self) -> int:
        """The tokens that a warm cache lacks: the previous turn's made-up reply, and the new prompt."""
        return self.turns[-1][0] + (self.turns[-2][1] if len(self.turns) > 1 else 0)


@dataclass(frozen=True, slots=True)
class Script:
    requests: list[PlannedRequest]
    warm_up: list[PlannedRequest]
    """One request for each shared system prompt, to put it in the cache as earlier use would have."""


def draw_shapes(
    workload: Workload,
    count: int,
    estimator: TokenEstimator,
    *,
    scale: float = 1.0,
    context_tokens: int | None = None,
    extra_reply_tokens: int = 0,
) -> list[RequestShape]:
    """Draw the lengths of the workload's first `count` requests. The result is deterministic."""
    generator = random.Random(workload.seed)
    numbers = itertools.count()

    def conversation(kind: RequestTemplate) -> list[RequestShape]:
        turns = [
            (generator.randint(*kind.prompt_tokens), generator.randint(*kind.reply_tokens))
            for _ in range(kind.turns)
        ]
        fit = 1.0 if kind.fill_context else scale
        if context_tokens is not None and not kind.fill_context:
            fit = min(scale, _largest_scale(kind, estimator, context_tokens))
        shared = round(kind.shared_tokens * fit)
        turns = [
            (math.ceil(prompt * fit), min(reply, max(LEAST_REPLY_TOKENS, round(reply * fit))))
            for prompt, reply in turns
        ]
        if kind.fill_context and context_tokens:
            turns = _fill_context(kind, turns, estimator, context_tokens, extra_reply_tokens)
        number, at_s = next(numbers), kind.at_s or 0
        return [RequestShape(kind, number, shared, tuple(turns[: n + 1]), at_s) for n in range(kind.turns)]

    def rounds() -> Iterator[RequestShape]:
        while True:
            conversations = [conversation(kind) for kind in workload.requests for _ in range(kind.count)]
            order = [turns for turns in conversations for _ in turns]
            generator.shuffle(order)
            order.sort(key=lambda turns: turns[0].at_s)  # a shortened script keeps its start
            yield from (turns.pop(0) for turns in order)  # shuffled, yet each conversation stays in order

    return list(itertools.islice(rounds(), count))


def _largest_scale(kind: RequestTemplate, estimator: TokenEstimator, context_tokens: int) -> float:
    framing = (
        estimator.template_tokens
        + _MESSAGE_TOKENS * (2 * kind.turns - 1)
        + estimator.tokens(_ASK_FOR_BREVITY)
    )
    room = context_tokens * _USABLE_CONTEXT - framing
    longest = kind.shared_tokens + kind.turns * (kind.prompt_tokens[1] + kind.reply_tokens[1])
    if longest <= room:
        return 1.0
    room -= kind.turns * min(LEAST_REPLY_TOKENS, kind.reply_tokens[1])
    if room < 2 * kind.turns:
        raise UsageError(
            f"A context of {context_tokens:,} tokens has no room for this workload's conversations once the "
            "chat template is added. Raise --context, or choose another --workload."
        )
    return room / longest


def _fill_context(
    kind: RequestTemplate,
    turns: list[tuple[int, int]],
    estimator: TokenEstimator,
    context_tokens: int,
    extra_reply_tokens: int,
) -> list[tuple[int, int]]:
    *earlier, (shortest_prompt, shortest_reply) = turns
    used = (
        estimator.template_tokens
        + kind.shared_tokens
        + sum(sum(turn) + 2 * _MESSAGE_TOKENS for turn in earlier)
    )
    reply = min(shortest_reply + extra_reply_tokens, (context_tokens - used) // 2)
    prompt = max(shortest_prompt, round(context_tokens * _FILLED_CONTEXT) - used - reply)
    return [*earlier, (prompt, max(1, context_tokens - used - prompt))]


def write_script(shapes: Sequence[RequestShape], estimator: TokenEstimator, salt: str) -> Script:
    """Generate text for the requests. Each salt gives other text, so runs do not share cached prompts."""

    def system(shape: RequestShape) -> list[WireMessage]:
        text = estimator.text(
            f"{salt} system {shape.kind.name} {shape.kind.request_class}", shape.shared_tokens
        )
        return [{"role": "system", "content": text}] if shape.shared_tokens else []

    def request(number: int, shape: RequestShape) -> PlannedRequest:
        kind, messages = shape.kind, system(shape)
        ending = _ASK_FOR_BREVITY if kind.ends == "early" else ""
        for turn, (prompt_tokens, reply_tokens) in enumerate(shape.turns):
            seed = f"{salt} {shape.conversation} {turn}"
            prompt = estimator.text(f"{seed} prompt", prompt_tokens - estimator.tokens(ending))
            prompt = prompt.rstrip(".,") + ending if ending else prompt
            messages.append({"role": "user", "content": prompt})
            messages.append({"role": "assistant", "content": estimator.text(f"{seed} reply", reply_tokens)})
        name, forced = kind.name or kind.request_class, kind.ends == "limit"
        return PlannedRequest(
            tuple(messages[:-1]), shape.reply_tokens, kind.request_class, forced, name, shape.at_s, number
        )

    longest = {
        (shape.kind.name, shape.kind.request_class): shape
        for shape in sorted(shapes, key=lambda shape: shape.shared_tokens)
        if shape.shared_tokens
    }
    greeting = {"role": "user", "content": "Hello."}
    return Script(
        [request(number, shape) for number, shape in enumerate(shapes)],
        [
            PlannedRequest((*system(shape), greeting), 2, shape.kind.request_class)
            for shape in longest.values()
        ],
    )


def with_poisson_arrivals(
    requests: Sequence[PlannedRequest], rate_per_s: float, seed: int = 1
) -> list[PlannedRequest]:
    """Give the requests Poisson arrival times with this mean rate. Another rate scales the same pattern."""
    generator = random.Random(seed)
    moments = sorted(generator.random() for _ in requests)
    return [
        replace(request, at_s=(moment - moments[0]) * len(requests) / rate_per_s)
        for request, moment in zip(requests, moments, strict=True)
    ]
