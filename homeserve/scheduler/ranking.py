"""Order requests by class and fair share, decide who may preempt whom, and prevent starvation."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from homeserve.scheduler.plan import Chunk
from homeserve.scheduler.policy import Policy
from homeserve.scheduler.request import Request
from homeserve.values.jobs import Job, RequestClass

OUTPUT_TOKEN_WEIGHT = 2
"""A reply token counts as this many prompt tokens."""

_Account = tuple[RequestClass, str]
_LONG_PROMPT_TOKENS = 512
_TURN_S = 0.4  # length of a reserved turn: short enough to keep other replies within their pause targets
_OVERDUE_SHARE = 0.1
_STARVED_S = 10.0  # how long the most urgent class may hold up a turn that is due
_MOST_RECOMPUTES = 2  # a request recomputed this often is preempted no more, except by the most urgent class
_MOST_STARVED_RECOMPUTES = 8


def _account(job: Job) -> _Account:
    return job.request_class, job.owner.id


class TokenCounters:
    """Tokens served per owner and class, as in Sheng and others' virtual token counter. Lowest goes next."""

    def __init__(self) -> None:
        self._served: dict[_Account, float] = {}
        self._open: Counter[_Account] = Counter()

    def served(self, job: Job) -> float:
        return self._served[_account(job)]

    def charge(self, job: Job, tokens: int) -> None:
        self._served[_account(job)] += tokens / job.owner.weight

    def join(self, job: Job) -> None:
        """Add a request. A returning owner is raised to the lowest active counter: idling earns nothing."""
        account = _account(job)
        if account not in self._open:
            rivals = [self._served[other] for other in self._open if other[0] == job.request_class]
            floor = min(rivals, default=float("inf"))
            # Forget the absent owners whose counters are below that. Those who used more than their share
            # keep theirs.
            self._served = {
                other: served
                for other, served in self._served.items()
                if other[0] != job.request_class or served >= floor
            }
            self._served.setdefault(account, floor if rivals else 0.0)
        self._open[account] += 1

    def leave(self, job: Job) -> None:
        self._open -= Counter([_account(job)])


@dataclass(slots=True)
class _ReservedTurn:
    """A reserved share of engine time for starved requests. Credit builds up, and one `holder` spends it."""

    credit_s: float = 0.0
    holder: Request | None = None
    blocked_s: float = 0.0


class Ranking:
    """Lower ranks go first. Among equals the owner served least goes first, then the earliest arrival."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._counters = TokenCounters()
        self._background, self._overdue = _ReservedTurn(), _ReservedTurn()

    def join(self, request: Request) -> None:
        self._counters.join(request.job)

    def leave(self, request: Request) -> None:
        self._counters.leave(request.job)
        for turn in (self._background, self._overdue):
            if turn.holder is request:
                turn.holder, turn.blocked_s = None, 0.0

    def level(self, request: Request) -> int:
        """The class's priority, lowered to `document`'s for a long prompt unless it is of the top class."""
        priority = self._priority(request)
        long = request.first_token_s is None and request.owed > _LONG_PROMPT_TOKENS
        if long and priority != self.policy.top_priority:
            return max(priority, self.policy.classes["document"].priority)
        return priority

    def is_top(self, request: Request) -> bool:
        return self._priority(request) == self.policy.top_priority

    def rank(self, request: Request) -> float:
        """The request's `level`, or one next to the top priority while it holds a reserved turn."""
        if self.policy.static:
            return 0
        for turn in (self._background, self._overdue):
            if turn.holder is request:
                return self.policy.top_priority + (-0.5 if turn.blocked_s > _STARVED_S else 0.5)
        return self.level(request)

    def overdue(self, request: Request, now_s: float) -> bool:
        return now_s - request.arrived_s > self.policy.classes[request.job.request_class].deadline_s

    def for_slots(self, waiting: Iterable[Request], running: Iterable[Request]) -> list[Request]:
        """Order requests for admission. Admitted prompts count as served, so no owner takes every slot."""
        promised: dict[str, int] = {}
        for request in running:
            promised[request.job.owner.id] = promised.get(request.job.owner.id, 0) + request.owed
        return self._sorted(waiting, lambda request: promised.get(request.job.owner.id, 0))

    def for_prefill(self, requests: Iterable[Request]) -> list[Request]:
        """Order requests for prefill. The rest of each prompt counts as served, so short ones go first."""
        return self._sorted(requests, lambda request: request.owed)

    def for_pausing(self, running: Iterable[Request]) -> list[Request]:
        """Order requests for preemption: lowest ranked first, and among equals those not yet decoding."""
        last_first = reversed(self._sorted(running, lambda _: 0))
        return sorted(last_first, key=lambda request: (-self.rank(request), request.decoding))

    def may_pause(self, victim: Request, challenger: Request, running: Collection[Request]) -> bool:
        """May the challenger preempt the victim? The first of these that applies decides:

        1. Nobody may in a static batch, and hardly anybody if the victim keeps losing its cache.
        2. The lower rank wins, then the more urgent class.
        3. Between equals, an owner who was served less may take a slot from one who holds more.
        """
        if self.policy.static:
            return False
        rank, victim_rank = self.rank(challenger), self.rank(victim)
        if victim.recomputes >= _MOST_RECOMPUTES and not self._top_class_preempts(victim, challenger):
            return False
        if self.level(victim) != self.level(challenger) or victim_rank < rank:
            return rank < victim_rank
        if self._priority(victim) != self._priority(challenger):
            return self._priority(challenger) < self._priority(victim)

        # Between equals, only an owner served less, and only to even out slots: that cannot swing back.
        def share(request: Request, change: int) -> float:
            owner, level = request.job.owner, self.level(request)
            held = sum(other.job.owner.id == owner.id and self.level(other) == level for other in running)
            return (held + change) / owner.weight

        behind = self._counters.served(challenger.job) <= self._counters.served(victim.job)
        return behind and share(victim, -1) >= share(challenger, +1)

    def account(
        self, served: dict[Request, Chunk], everyone: Collection[Request], duration_s: float, now_s: float
    ) -> bool:
        """Charge a step to the requests in it, and credit those left out. Return whether ranks changed."""
        for request, chunk in served.items():
            self._counters.charge(
                request.job, len(chunk.tokens) * (OUTPUT_TOKEN_WEIGHT if request.decoding else 1)
            )
        turns = (self._background, self._overdue)
        if self.policy.static or (len(served) == len(everyone) and not any(t.holder for t in turns)):
            return False

        # A queue among equals always moves. Only running requests and those behind a higher class can starve.
        most_urgent = min(map(self.level, served))
        held_back = [r for r in everyone if r not in served and (r.running or self.level(r) > most_urgent)]
        background = [r for r in held_back if r.job.request_class == "background"]
        overdue = [r for r in held_back if self.overdue(r, now_s)]
        if self.policy.background_share:
            overdue = [r for r in overdue if r.job.request_class != "background"]

        before = [(turn.holder, turn.blocked_s > _STARVED_S) for turn in turns]
        self._advance(self._background, self.policy.background_share, background, served, duration_s)
        self._advance(self._overdue, _OVERDUE_SHARE, overdue, served, duration_s)
        return before != [(turn.holder, turn.blocked_s > _STARVED_S) for turn in turns]

    def _top_class_preempts(self, victim: Request, challenger: Request) -> bool:
        """Whether a top-class challenger may preempt a victim that has often been recomputed already."""
        urgent = self.rank(challenger) <= self.policy.top_priority
        return urgent and victim.starved_recomputes < _MOST_STARVED_RECOMPUTES

    def _advance(
        self,
        turn: _ReservedTurn,
        share: float,
        held_back: list[Request],
        served: Collection[Request],
        step_s: float,
    ) -> None:
        """Update a reserved turn after a step: spend its credit, or earn credit and choose a holder."""
        if turn.holder in served:
            turn.credit_s -= (1 - share) * step_s
            if turn.credit_s <= 0:
                turn.holder, turn.blocked_s = None, 0.0
        elif turn.holder:
            if any(self.level(request) == self.policy.top_priority for request in served):
                turn.blocked_s += step_s
        elif held_back:
            turn.credit_s += share * step_s
            if turn.credit_s >= _TURN_S:
                # Take the first in line at each level, and of those the one that was served longest ago.
                firsts = {self.level(r): r for r in reversed(self._sorted(held_back, lambda _: 0))}
                turn.holder = min(firsts.values(), key=lambda request: request.served_s)

    def _priority(self, request: Request) -> int:
        return self.policy.classes[request.job.request_class].priority

    def _sorted(self, requests: Iterable[Request], extra_tokens: Callable[[Request], int]) -> list[Request]:
        def key(request: Request) -> tuple[float, ...]:
            job = request.job
            served = self._counters.served(job) + extra_tokens(request) / job.owner.weight
            return self.rank(request), self._priority(request), served, request.arrived_s

        return sorted(requests, key=(lambda request: request.arrived_s) if self.policy.static else key)
