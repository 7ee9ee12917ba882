"""Simulate a server: run requests through the real scheduler, on step times learned from a replay."""

import itertools
import random
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from homeserve.loadgen.sample import Sample
from homeserve.loadgen.script import RequestShape
from homeserve.scheduler.costs import StepCosts, StepShape
from homeserve.scheduler.plan import Advanced, Chunk, MemoryTraits, Result, Sampled
from homeserve.scheduler.policy import Policy
from homeserve.scheduler.scheduler import Scheduler
from homeserve.sizing.cache import CacheLayout
from homeserve.values.engine import EngineParams
from homeserve.values.jobs import Job, Owner, Prompt, Token
from homeserve.values.status import StepView

_TRAINING_STEPS = 1000
"""The steps that the cost model is trained on: enough for it to settle, at 0.1 ms each."""
_OWNER = Owner("")
_A_TOKEN, _NO_TOKEN = Sampled([Token(0, b"")]), Sampled([])
_GATHER_POLL_S = 0.002
_GENERATION_PROMPT_TOKENS = 4


class _TimedStep(NamedTuple):
    shape: StepShape
    duration_s: float
    play: int


class MeasuredCosts(StepCosts):
    """The scheduler's cost model, trained on a replay's steps and then frozen.

    That model discounts stalls, which people do wait for. So its predictions are scaled, for each size of
    step, until they add up to the measured time.
    """

    def __init__(self, plays: Sequence[Sequence[StepView]], traits: MemoryTraits) -> None:
        """Train on the steps of each run in `plays`. At least one run must have steps."""
        steps = [
            _TimedStep(_shape(step, traits), step.duration_s, number)
            for number, play in enumerate(plays)
            for step in play
            if step.work
        ]
        few, many = min(steps), max(steps)
        super().__init__(few.duration_s, many.duration_s / many.shape.rows / 2)
        self._usual_scale, self._scales = 1.0, dict[int, float]()
        # Weight the sample towards long steps, or the many decode steps would swamp the few prefills.
        for step in random.Random(0).choices(
            steps, [step.duration_s**0.5 for step in steps], k=_TRAINING_STEPS
        ):
            super().observe(step.shape, step.duration_s)

        sizes = defaultdict(list)
        for step in steps:
            sizes[_size(step.shape)].append(step)
        scales = {size: self._error_ratio(alike) for size, alike in sizes.items()}
        self._usual_scale, self._scales = self._error_ratio(steps), scales

        shared = [step for alike in sizes.values() if alike[0].play != alike[-1].play for step in alike]
        ratios = [self._error_ratio(s for s in shared if s.play == play) for play in {s.play for s in shared}]
        self.speed_variation = max(ratios, default=1) / min(ratios, default=1) - 1
        """How much slower the box was in its slowest run than in its fastest, for steps of the same size."""

    def predict(self, shape: StepShape) -> float:
        return self._scales.get(_size(shape), self._usual_scale) * super().predict(shape)

    def observe(self, shape: StepShape, duration_s: float) -> None:
        """Do nothing, since the model must not learn from simulated steps."""

    def _error_ratio(self, steps: Iterable[_TimedStep]) -> float:
        times_s = [(step.duration_s, self.predict(step.shape)) for step in steps]
        return sum(measured_s for measured_s, _ in times_s) / sum(expected_s for _, expected_s in times_s)


def _size(shape: StepShape) -> int:
    """Return a step's size class: its rows, rounded up to a power of two above 8."""
    return shape.rows if shape.rows <= 8 else 1 << (shape.rows - 1).bit_length()


def _shape(step: StepView, traits: MemoryTraits) -> StepShape:
    chunks = [
        Chunk("", 0, max(0, each.computed_tokens - each.tokens), [0] * each.tokens, each.phase == "decode")
        for each in step.work
    ]
    return traits.shape_of(chunks)


def traits_of(cache: CacheLayout, params: EngineParams) -> MemoryTraits:
    """Predict the cache traits that a worker would measure at load. Sliding windows count as full."""
    tokens, kv_type = params.context_tokens, params.kv_type
    fixed_bytes = cache.checkpoint_bytes(tokens, kv_type)
    return MemoryTraits(
        rewinds=not fixed_bytes,
        token_bytes=(cache.conversation_bytes(tokens, kv_type) - fixed_bytes) // tokens,
        fixed_bytes=fixed_bytes,
        recurrent=bool(cache.values("state")),
    )


@dataclass(slots=True)
class _Reply:
    shape: RequestShape
    token_at_s: list[float] = field(default_factory=list)

    def sample(self) -> Sample:
        sent_s, times_s = self.shape.at_s, self.token_at_s
        return Sample(
            request_class=self.shape.kind.request_class,
            outcome="completed",
            sent_s=sent_s,
            ttft_s=times_s[0] - sent_s,
            itl_s=[later - earlier for earlier, later in itertools.pairwise(times_s)],
            completion_s=times_s[-1] - sent_s,
            output_tokens=len(times_s),
        )


@dataclass(frozen=True, slots=True)
class SimulatedServer:
    params: EngineParams
    policy: Policy
    traits: MemoryTraits
    costs: StepCosts
    template_tokens: int

    def play(self, shapes: Sequence[RequestShape], slowness: float = 1.0) -> list[Sample]:
        """Simulate the requests, with their system prompts cached. `slowness` multiplies step times."""
        now_s = 0.0
        scheduler = Scheduler(self.params, self.policy, self.traits, self.costs, (), lambda: now_s)

        def step() -> None:
            nonlocal now_s
            plan = scheduler.plan()
            step_s = slowness * self.costs.predict(plan.shape) if plan.chunks else _GATHER_POLL_S
            now_s += step_s
            sampled = {chunk.request_id: _A_TOKEN if chunk.outputs else _NO_TOKEN for chunk in plan.chunks}
            scheduler.apply(plan, Result(step_s, sampled))

        texts: dict[object, int] = {}
        for system in {self._system(shape, texts) for shape in shapes if shape.shared_tokens}:
            prompt = Prompt((*system, 0), branch_points=(len(system),))
            scheduler.submit(Job("warm-up", prompt, _OWNER, max_tokens=1))
            while scheduler.waiting or scheduler.running:
                step()
        scheduler.take_changes()

        began_s = now_s
        replies = {str(number): _Reply(shape) for number, shape in enumerate(shapes)}
        coming = deque(sorted(replies, key=lambda name: replies[name].shape.at_s))
        while coming or scheduler.waiting or scheduler.running:
            if not (scheduler.waiting or scheduler.running):
                now_s = max(now_s, began_s + replies[coming[0]].shape.at_s)
            while coming and began_s + replies[coming[0]].shape.at_s <= now_s:
                name = coming.popleft()
                scheduler.submit(self._job(name, replies[name].shape, texts))
            step()
            for change in scheduler.take_changes():
                if isinstance(change, Advanced) and change.tokens:
                    replies[change.request_id].token_at_s.append(now_s - began_s)
        return [reply.sample() for reply in replies.values()]

    def _system(self, shape: RequestShape, texts: dict[object, int]) -> tuple[int, ...]:
        own = _text(texts, (shape.kind.name, shape.kind.request_class), shape.shared_tokens)
        return own or _text(texts, "the template's own", self.template_tokens - _GENERATION_PROMPT_TOKENS)

    def _job(self, name: str, shape: RequestShape, texts: dict[object, int]) -> Job:
        system = self._system(shape, texts)
        said_tokens = sum(map(sum, shape.turns)) - shape.reply_tokens + 2 * _GENERATION_PROMPT_TOKENS
        tokens = (*system, *_text(texts, shape.conversation, said_tokens))[: self.params.context_tokens - 1]
        prompt = Prompt(tokens, branch_points=(len(system), len(tokens) - _GENERATION_PROMPT_TOKENS))
        request_class = shape.kind.request_class
        return Job(
            name, prompt, _OWNER, request_class, shape.reply_tokens, one_off=request_class == "background"
        )


def _text(texts: dict[object, int], key: object, tokens: int) -> tuple[int, ...]:
    """Return stand-in tokens for a text. Two texts share a prefix only if they have the same key."""
    return (texts.setdefault(key, len(texts) + 1),) * tokens
