"""Continuous batching: every step, drop what has finished, admit what waits, and plan one batch."""

from collections.abc import Callable, Collection, Sequence
from typing import Literal

from homeserve.scheduler.batch import Batcher, StepConditions
from homeserve.scheduler.cache import WORTH_KEEPING_TOKENS, Cache, Hit
from homeserve.scheduler.costs import StepCosts, StepShape
from homeserve.scheduler.drafts import Offer
from homeserve.scheduler.plan import (
    Advanced,
    Change,
    Chunk,
    Failed,
    Finished,
    MemoryTraits,
    Operation,
    Paused,
    Plan,
    Queued,
    Result,
    Sampled,
    Started,
)
from homeserve.scheduler.policy import Policy
from homeserve.scheduler.ranking import Ranking
from homeserve.scheduler.request import Request
from homeserve.values.engine import EngineParams
from homeserve.values.jobs import Job

_CROWDED_POOL_RATIO = 1.3  # some backends read idle conversations' cells in every step
_GROWTH_TOKENS = 32  # room kept for each reply at admission, so that nobody is admitted only to be paused
# A new request must wait for a read-ahead step, so that lasts 30 ms, or 1.5 one-token steps if longer.
_READ_AHEAD_S, _READ_AHEAD_PASSES = 0.03, 1.5


class Scheduler:
    """Admits, preempts and advances requests. Call `plan`, have a runner execute it, `apply` the result.

    `submit` and `cancel` may be called only between an `apply` and the next `plan`. A job's prompt must be
    shorter than the context, and the context no larger than the pool: then every job ends.
    """

    def __init__(
        self,
        params: EngineParams,
        policy: Policy,
        traits: MemoryTraits,
        costs: StepCosts,
        end_tokens: Collection[int],
        clock: Callable[[], float],
        offers: Callable[[Request], Sequence[Offer]] = lambda _: (),
    ) -> None:
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        self.cache = Cache(params, traits)
        self._params = params
        self._traits = traits
        self._costs = costs
        self._end_tokens = end_tokens
        self._clock = clock
        self._ranking = Ranking(policy)
        self._batcher = Batcher(params, traits, costs, self._ranking, offers)
        self._requests: dict[str, Request] = {}
        self._changes: list[Change] = []
        self._admission_due = False  # has anything happened that could let a waiting request in?
        self._emptied_s = self._planning_since_s = 0.0
        self._unlearned: list[tuple[StepShape, float]] = []

    def submit(self, job: Job) -> None:
        now_s, context = self._clock(), self._params.context_tokens
        limit_tokens = min(context, len(job.prompt.tokens) + (job.max_tokens or context))
        request = Request(
            job, [*job.prompt.tokens, *job.reply], limit_tokens, arrived_s=now_s, served_s=now_s
        )
        request.computed = self.cache.find(request).tokens
        self._requests[job.id] = request
        self._ranking.join(request)
        self.waiting.append(request)
        self._changes.append(Queued(job.id))
        self._admission_due = True

    def cancel(self, request_id: str) -> None:
        if request := self._requests.get(request_id):
            self._remove(request)

    def reconfigure(self, policy: Policy) -> None:
        self._ranking.policy = policy
        self._admission_due = True

    def take_changes(self) -> list[Change]:
        changes, self._changes = self._changes, []
        return changes

    def plan(self, *, idle: bool = True) -> Plan:
        """Admit waiting requests and plan the next step.

        With no requests and `idle` set, prefill the expected start of a chat's next prompt.
        """
        if idle and not self._requests:
            return plan_reading_ahead(self.cache, self._traits, self._costs, self._params.step_tokens)
        if self._admission_due and self._may_admit():
            while self._admit_one():
                pass
            self._admission_due = False
        cache, self._planning_since_s = self.cache, self._clock()
        while True:
            around = StepConditions(cache.used_cells, cache.moved_bytes, cache.spare_cells)
            plan = self._batcher.fill(self.running, around, self._clock())
            if plan.shape.rows <= around.spare_cells:
                break
            self._pause(max(self._ranking.for_pausing(self.running), key=self._ranking.level))
        cache.make_room(plan.shape.rows)
        plan.shape = plan.shape._replace(moved_bytes=cache.moved_bytes)
        plan.operations = cache.take_operations()
        return plan

    def apply(self, plan: Plan, result: Result) -> None:
        if result.cache_lost:
            self.forget_cache()
        if result.cache_lost or not plan.chunks:
            return
        if plan.reads_ahead:
            self._unlearned.append((plan.shape, result.runner_s))
            return
        now_s = self._clock()
        served = {self._requests[chunk.request_id]: chunk for chunk in plan.chunks}
        undrafted = sum(draft.most_tokens - result.sampled[key].drafted for key, draft in plan.drafts.items())
        shape = plan.shape._replace(rows=plan.shape.rows - undrafted, outputs=plan.shape.outputs - undrafted)
        # Planning and sampling count too. Each source of drafts keeps its own costs.
        self._unlearned.append((shape, now_s - self._planning_since_s - result.drafting_s))
        self._batcher.observe(list(served), self.running, result.runner_s)
        reranked = self._ranking.account(served, self._requests.values(), result.runner_s, now_s)
        self._admission_due |= reranked or not all(request.decoding for request in served)
        for request, chunk in served.items():
            request.served_s = now_s
            self._advance(request, chunk, result.sampled[chunk.request_id], now_s)

    def learn_costs(self) -> None:
        """Teach the cost model what the applied steps took. This can wait until the device is busy."""
        while self._unlearned:
            self._costs.observe(*self._unlearned.pop(0))

    def save_while_idle(self) -> bool:
        """While idle, copy one conversation to host RAM ahead of its eviction. Return whether one was."""
        cells = self.cache.used_cells
        crowded_s, empty_s = (self._costs.predict(StepShape(1, 1, idle_cells=held)) for held in (cells, 0))
        return self.cache.save_while_idle(empty_pool=crowded_s > _CROWDED_POOL_RATIO * empty_s)

    def save_for_sleep(self) -> list[Operation]:
        """Before the worker exits, drop all requests and save as much of the cache as fits in host RAM."""
        for request in [*self.running, *self.waiting]:
            self._remove(request)
        self.cache.save_everything()
        return self.cache.take_operations()

    def forget_cache(self) -> None:
        """Start an empty cache after the runner cleared its memory. Running requests are recomputed."""
        for request in self.running.copy():
            self._pause(request)
        self.cache = Cache(self._params, self._traits)

    def _may_admit(self) -> bool:
        if self.running or not self.waiting:
            return not self._ranking.policy.static  # a static batch starts together, and nobody joins it
        waited_s = self._clock() - max(self._emptied_s, self.waiting[0].arrived_s)
        return len(self.waiting) >= self._params.slots or waited_s >= self._batcher.gather_s(self.waiting)

    def _admit_one(self) -> bool:
        """Start the first waiting request that can have a slot and cells, preempting others if it may.

        One that does not fit is passed over, until it is overdue: then nobody behind it is let in.
        """
        full = len(self.running) == self._params.slots
        candidates = self._ranking.for_pausing(self.running)
        for request in self._ranking.for_slots(self.waiting, self.running):
            if full and not any(self._ranking.may_pause(r, request, self.running) for r in candidates):
                continue
            hit = self.cache.find(request)
            if self._waits_for_prefix(request, hit):
                continue
            victims = self._victims(request, hit, candidates)
            if victims is not None:
                for victim in victims:
                    self._pause(victim)
                self._start(request)
                return True
            earlier = [other for other in self.running if other.arrived_s <= request.arrived_s]
            if self._ranking.overdue(request, self._clock()) and self._fits(request, hit, earlier):
                break  # it has been overtaken for long enough: admit nobody until it fits
        return False

    def _waits_for_prefix(self, request: Request, hit: Hit) -> bool:
        """Whether the request should wait for a running one that is computing their shared prefix."""
        if self._ranking.policy.static:
            return False
        for leader in self.running:
            if leader.first_token_s is None and self._ranking.rank(leader) <= self._ranking.rank(request):
                common = self.cache.will_hold(leader, request)
                if common > leader.computed and common - hit.tokens >= 2 * WORTH_KEEPING_TOKENS:
                    self.cache.expect_branch(leader, common)
                    return True
        return False

    def _victims(self, request: Request, hit: Hit, candidates: list[Request]) -> list[Request] | None:
        """The fewest to pause so that the request has a slot and room, or None if it must wait."""
        staying, victims = self.running.copy(), []
        for candidate in candidates:
            if self._fits(request, hit, staying):
                break
            if self._ranking.may_pause(candidate, request, staying) and self._keeps_cache(
                candidate, request, hit
            ):
                staying.remove(candidate)
                victims.append(candidate)
        return victims if self._fits(request, hit, staying) else None

    def _keeps_cache(self, victim: Request, request: Request, hit: Hit) -> bool:
        """Whether the victim may be paused: a more urgent one only if it will keep its cache meanwhile."""
        if self._ranking.level(victim) >= self._ranking.level(request):
            return True
        has_spare = self._params.sequences > self._params.slots
        can_park = has_spare or self.cache.store.could_hold(len(victim.tokens), len(request.tokens))
        return can_park and self._has_cells(request, hit, self.running)

    def _fits(self, request: Request, hit: Hit, beside: list[Request]) -> bool:
        return len(beside) < self._params.slots and self._has_cells(request, hit, beside)

    def _has_cells(self, request: Request, hit: Hit, beside: list[Request]) -> bool:
        """Whether the pool holds every prompt and a little more. Most replies end far below their limit."""

        def soon(request: Request) -> int:
            return min(len(request.tokens) + _GROWTH_TOKENS, request.limit_tokens)

        sequences = [other.sequence for other in beside]
        cells = self.cache.ledger.cells(sequences) + sum(soon(other) - other.computed for other in beside)
        cells += soon(request) - self.cache.cells_shared(hit, sequences)
        return cells <= self._params.pool_tokens

    def _start(self, request: Request) -> None:
        expected = request.computed
        self.cache.acquire(request, self._clock())
        if request.served_s > request.arrived_s and expected - request.computed >= WORTH_KEEPING_TOKENS:
            request.recomputes += 1
            request.starved_recomputes += any(map(self._ranking.is_top, self.waiting))
        request.slot = min(set(range(self._params.slots)) - {other.slot for other in self.running})
        request.status = "decode" if request.output_tokens and request.owed == 1 else "prefill"
        self.waiting.remove(request)
        self.running.append(request)
        self._changes.append(Started(request.job.id, request.slot, request.computed))

    def _pause(self, request: Request) -> None:
        self._vacate(request, paused=True)
        self.waiting.append(request)
        self._changes.append(Paused(request.job.id))

    def _advance(self, request: Request, chunk: Chunk, sampled: Sampled, now_s: float) -> None:
        phase: Literal["prefill", "decode"] = "decode" if request.decoding else "prefill"
        tokens = sampled.tokens[: request.limit_tokens - len(request.tokens)]
        forced = max(len(tokens) - sampled.accepted - 1, 0)
        rows = len(chunk.tokens) + sampled.drafted
        self.cache.advance(request, rows, now_s)
        self.cache.roll_back(request, sampled.drafted - sampled.accepted)
        request.tokens += [token.id for token in tokens]
        counts = sampled.drafted + forced, sampled.accepted + forced
        self._changes.append(
            Advanced(chunk.request_id, request.slot, phase, rows, request.computed, tokens, *counts)
        )
        if sampled.failure:
            self._finish(request, Failed(chunk.request_id, sampled.failure))
        if sampled.failure or not tokens:
            return
        request.status = "decode"
        if request.first_token_s is None:
            request.first_token_s = now_s
        ended = tokens[-1].id in self._end_tokens
        if ended or len(request.tokens) >= request.limit_tokens:
            self._finish(request, Finished(chunk.request_id, "stop" if ended else "length"))

    def _finish(self, request: Request, change: Finished | Failed) -> None:
        self._remove(request)
        self._changes.append(change)

    def _remove(self, request: Request) -> None:
        if request.running:
            self._vacate(request, paused=False)
        else:
            self.waiting.remove(request)
            self.cache.unpin(request)
        del self._requests[request.job.id]
        self._ranking.leave(request)
        self._admission_due = True

    def _vacate(self, request: Request, *, paused: bool) -> None:
        self._emptied_s = self._clock()
        self.cache.release(request, self._emptied_s, paused=paused)
        self.running.remove(request)
        request.status = "paused"
        self._admission_due = True


def plan_reading_ahead(cache: Cache, traits: MemoryTraits, costs: StepCosts, step_tokens: int) -> Plan:
    """Plan one short idle step that prefills a chat's expected next prompt, or else an empty step."""
    if not (unread := cache.next_read_ahead()):
        return Plan(cache.take_operations(), [])

    def plan_of(chunk: Chunk, tokens: int) -> Plan:
        chunks = [chunk._replace(tokens=chunk.tokens[:tokens])]
        shape = traits.shape_of(chunks, cache.used_cells, cache.moved_bytes)
        return Plan([], chunks, shape, costs.predict(shape))

    plans = [plan_of(unread, min(2**power, step_tokens)) for power in range(step_tokens.bit_length() + 1)]
    limit_s = max(_READ_AHEAD_S, _READ_AHEAD_PASSES * plans[0].expected_s)
    plan = next(plan for plan in reversed(plans) if plan.expected_s <= limit_s)
    cache.advance_read_ahead(plan.chunks[0])
    plan.operations = cache.take_operations()
    return plan
