"""Simulate a server: run requests through the real scheduler, on step times learned from a replay."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from homeserve.loadgen.sample import Sample
from homeserve.loadgen.script import RequestShape
from homeserve.scheduler.costs import StepCosts
from homeserve.scheduler.plan import Advanced, MemoryTraits, Result, Sampled
from homeserve.scheduler.policy import Policy
from homeserve.scheduler.scheduler import Scheduler
from homeserve.sizing.cache import CacheLayout
from homeserve.values.engine import EngineParams
from homeserve.values.jobs import Job, Owner, Prompt, Token

_OWNER = Owner("")
_A_TOKEN, _NO_TOKEN = Sampled([Token(0, b"")]), Sampled([])
_GATHER_POLL_S = 0.002
_GENERATION_PROMPT_TOKENS = 4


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
            scheduler.submit(Job("", prompt, _OWNER, max_tokens=1))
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
