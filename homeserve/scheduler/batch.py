"""Fill one step: every decode, then as much prefill as the readers can bear."""

from homeserve.scheduler.costs import EFFICIENT_TOKENS, StepCosts, StepSize
from homeserve.scheduler.plan import Chunk, Plan
from homeserve.scheduler.ranking import Ranking
from homeserve.scheduler.request import Request

_PAUSE_MARGIN = 0.6  # of a pause target; the rest is for prediction error
_FIRST_TOKEN_MARGIN = 0.5  # of a first-token target; the rest is for the newcomer's own prompt
_CATCH_UP_SHARE = 0.5  # decode-only time allowed for readers' pace, against the prefill step before it
_GATHER_S = 0.05  # the longest that an idle engine waits for company
_GATHER_SHARE = 0.05  # of the step's own time, on the chance that another request comes
_FOLLOWED_SHARE = 0.5  # the same, when one is known to be on its way


class Batcher:
    def __init__(self, step_tokens: int, costs: StepCosts, ranking: Ranking) -> None:
        self._step_tokens = step_tokens
        self._costs = costs
        self._ranking = ranking
        self._catch_up_s = 0.0

    def fill(self, running: list[Request], now_s: float) -> Plan:
        running = _sharing_a_step(running)
        decoding = [request for request in running if request.decoding]
        plan = Plan([], [_chunk(request, 1) for request in decoding])
        if len(decoding) == len(running):
            return plan

        prefilling = self._ranking.for_prefill(request for request in running if not request.decoding)
        first = prefilling[0]
        if self._paced:  # a first token is not held up just to fill the step with less urgent work
            prefilling = [r for r in prefilling if self._ranking.rank(r) == self._ranking.rank(first)]
        size = self._size(decoding, prefilling)
        if self._catch_up_s > 0 and self._readers_lag(decoding, first, size.tokens, now_s):
            return plan

        budget = max(size.tokens - len(decoding), 1)
        for request in prefilling:
            if not budget:
                break
            stop = min(request.checkpoints_due, default=len(request.tokens))
            plan.chunks.append(_chunk(request, min(budget, stop - request.computed)))
            budget -= len(plan.chunks[-1].tokens)
        plan.expected_s = self._costs.predict(*_extent(plan.chunks))
        plan.over_target = size.over_limit and plan.expected_s > self._pause_limit_s(decoding)
        return plan

    def gather_s(self, waiting: list[Request]) -> float:
        """How long an idle engine waits for more requests, since small prompts cost less together."""
        if self._ranking.policy.static:
            return _GATHER_S
        if any(request.owed >= EFFICIENT_TOKENS for request in waiting):
            return 0.0
        step_s = self._costs.predict(sum(request.owed for request in waiting), waiting[0].computed)
        return min(step_s * (_FOLLOWED_SHARE if waiting[-1].job.followed else _GATHER_SHARE), _GATHER_S)

    def observe(self, plan: Plan, duration_s: float) -> None:
        if plan.expected_s:
            self._costs.observe(*_extent(plan.chunks), duration_s)
            self._catch_up_s = _CATCH_UP_SHARE * duration_s
        else:
            self._catch_up_s -= duration_s

    @property
    def _paced(self) -> bool:
        return self._ranking.policy.step_aim_s is not None

    def _pause_limit_s(self, decoding: list[Request]) -> float:
        classes = self._ranking.policy.classes
        targets = [classes[request.job.request_class].pause_s for request in decoding]
        return min(filter(None, targets), default=float("inf"))

    def _size(self, decoding: list[Request], prefilling: list[Request]) -> StepSize:
        policy = self._ranking.policy
        if policy.step_aim_s is None:
            return StepSize(self._step_tokens)
        pause_s = self._pause_limit_s(decoding)
        # With nobody reading, steps are full, unless one alone would cost an urgent newcomer its target.
        newcomer_s = _FIRST_TOKEN_MARGIN * min(targets.deadline_s for targets in policy.classes.values())
        return self._costs.choose(
            most=self._step_tokens,
            decodes=len(decoding),
            owed=sum(request.owed for request in prefilling),
            depth=prefilling[0].computed,
            aim_s=newcomer_s if pause_s == float("inf") else policy.step_aim_s,
            limit_s=_PAUSE_MARGIN * pause_s,
        )

    def _readers_lag(self, decoding: list[Request], first: Request, tokens: int, now_s: float) -> bool:
        """Would this step leave a more urgent reply behind its pace? Then decodes go alone."""
        if not self._paced:
            return False
        then_s = now_s + self._costs.predict(min(tokens, first.owed), first.computed)
        for request in decoding:
            pace = self._ranking.policy.classes[request.job.request_class].pace_tokens_per_s
            if pace and request.first_token_s is not None:
                lags = request.output_tokens < pace * (then_s - request.first_token_s)
                if lags and self._ranking.rank(request) < self._ranking.rank(first):
                    return True
        return False


def _sharing_a_step(running: list[Request]) -> list[Request]:
    """A request suspected of killing a worker gets steps of its own, by turns with everyone else."""
    groups = [[request] for request in running if request.alone]
    if groups and (trusted := [request for request in running if not request.alone]):
        groups.append(trusted)
    return min(groups, key=lambda group: max(request.served_s for request in group), default=running)


def _chunk(request: Request, tokens: int) -> Chunk:
    start, end = request.computed, request.computed + tokens
    return Chunk(
        request.job.id, request.sequence, start, request.tokens[start:end], int(end == len(request.tokens))
    )


def _extent(chunks: list[Chunk]) -> tuple[int, float]:
    """A step's tokens, and their mean position."""
    tokens = sum(len(chunk.tokens) for chunk in chunks)
    return tokens, sum(len(chunk.tokens) * (chunk.start + chunk.end) / 2 for chunk in chunks) / tokens
