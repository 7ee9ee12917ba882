"""A runner that tracks what is in every cache cell, and a bench that drives the worker's real loop with it.

A token is a hash of what the sequence's memory really holds. So any slip in sharing, trimming, saving or
restoring changes the reply, and whatever llama.cpp would refuse or get silently wrong fails an assertion.
"""

import random
from collections import defaultdict, deque
from concurrent.futures import wait
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from homeserve.config.settings import Settings
from homeserve.kinds.text.protocol import Cancel, ReadAhead
from homeserve.kinds.text.worker.executor import CacheLostError
from homeserve.kinds.text.worker.loop import Loop
from homeserve.kinds.text.worker.sampling import Sampler
from homeserve.scheduler.costs import StepCosts
from homeserve.scheduler.drafts import Offer
from homeserve.scheduler.plan import (
    Advanced,
    Finished,
    Forget,
    MemoryTraits,
    Paused,
    Restore,
    Save,
    Share,
    Started,
    Trim,
)
from homeserve.scheduler.policy import Policy
from homeserve.values.engine import EngineParams
from homeserve.values.jobs import Job, NextTurn, Owner, Prompt, Sampling

VOCABULARY = 256
GREEDY = Sampling(temperature=0)
END = 0
DENSE = MemoryTraits(rewinds=True, token_bytes=10, rollback_tokens=24)
STATEFUL = MemoryTraits(rewinds=False, token_bytes=5, fixed_bytes=200, recurrent=True, rollback_tokens=3)
WINDOWED = MemoryTraits(
    rewinds=False, token_bytes=5, window_tokens=64, window_token_bytes=5, rollback_tokens=24
)


@dataclass(eq=False)
class Cell:
    token: int
    position: int


def before(cells, position):
    return [cell for cell in cells if cell.position < position]


def logits_after(tokens, ends):
    """A likely token and a runner-up, so that the seed and the penalties matter."""
    choice = hash(tuple(tokens))
    logits = np.full(VOCABULARY, -50, np.float32)
    for rank, token in enumerate((choice % 50, (choice // 50) % 50)):
        logits[token + (0 if ends else 1)] = 2 - rank
    return logits


class FakeGrammar:
    """It forces the fifth and sixth of every six tokens."""

    def __init__(self):
        self.position = 0

    def forced_token(self, ahead=0):
        return 60 + place if (place := (self.position + ahead) % 6) >= 4 else None

    def mask(self, logits):
        if (token := self.forced_token()) is not None:
            logits[:token] = logits[token + 1 :] = -np.inf

    def accept(self, token):
        assert self.forced_token() in (None, token)
        self.position += 1

    def count_allowed(self, tokens):
        wrong = (at for at, token in enumerate(tokens) if self.forced_token(at) not in (None, token))
        return next(wrong, len(tokens))


def sampler_for(job):
    return Sampler(job, [END], FakeGrammar() if job.grammar else None)


class Seer:
    """A source of drafts that knows each reply, and gets a token right with a given chance."""

    name = "seer"

    def __init__(self, runner, chance, token_s=0.0):
        self.runner, self.chance, self.token_s = runner, chance, token_s
        self.random, self.requests = random.Random(0), {}

    def offer(self, request):
        if request.job.id not in self.requests:
            whole = solo_reply(
                replace(request.job, reply=()), self.runner.params.context_tokens, self.runner.ends
            )
            self.requests[request.job.id] = request, whole
        return Offer(self.name, [self.chance**n for n in range(1, 16)], self.token_s or 1e-9)

    def draft(self, wanted):
        self.runner.now_s += self.token_s * max(wanted.values())
        drafts = {}
        for name, count in wanted.items():
            request, whole = self.requests[name]
            right = whole[request.output_tokens :][:count]
            drafts[name] = [token if self.random.random() < self.chance else 55 for token in right]
        return drafts

    def forget(self, request_id):
        self.requests.pop(request_id, None)


def solo_reply(job, context_tokens, ends=False):
    tokens, sampler = list(job.prompt.tokens), sampler_for(job)
    limit = min(context_tokens, len(tokens) + (job.max_tokens or context_tokens))
    while len(tokens) < limit:
        tokens.append(sampler.sample(logits_after(tokens, ends)))
        if tokens[-1] == END:
            break
    return tokens[len(job.prompt.tokens) :]


def cpu_cost_s(chunks):
    """Roughly a small model on two cores."""
    return 0.01 + sum(len(chunk.tokens) * (0.003 + chunk.start * 1.7e-6) for chunk in chunks)


class FakeRunner:
    """Its work takes time only on its own clock."""

    end_tokens, draft_sources = (END,), ()
    asynchronous = False
    """Like a GPU, it computes after `launch` has returned."""

    def __init__(self, params, traits, ends, cost_s, now_s=0.0, costs=None):
        self.params, self.traits, self.ends = params, traits, ends
        self.costs, self.cost_s, self.now_s = costs or StepCosts(0.01, 0.003), cost_s, now_s
        self.refuses = False
        self.clear()

    def clear(self):
        self.cells = [[] for _ in range(self.params.sequences)]
        self.state = [()] * self.params.sequences  # What a memory that cannot be rewound has taken in.
        self.undoable = [0] * self.params.sequences  # Once, and only straight after a step.
        self.saved = {}

    def sampler(self, job):
        return sampler_for(job)

    def piece(self, token):
        return b""

    def positions(self):
        return [cells[-1].position + 1 if cells else 0 for cells in self.cells]

    @property
    def used_cells(self):
        """Of whichever cache is fuller. Each sequence has window cells of its own."""
        windows = sum(min(len(sequence), self.traits.window_tokens) for sequence in self.cells)
        return max(windows, len({cell for sequence in self.cells for cell in sequence}))

    @property
    def host_bytes(self):
        return sum(
            self.traits.checkpoint_bytes(len(state))
            if held is None
            else self.traits.sequence_bytes(len(held))
            for held, state in self.saved.values()
        )

    def rearrange(self, operations):
        if self.refuses:
            self.refuses = False
            raise CacheLostError("a scripted loss")
        for operation in operations:
            self.carry_out(operation)
            assert self.used_cells <= self.params.pool_tokens
            assert self.host_bytes <= self.params.host_cache_bytes

    def launch(self, chunks):
        whole = [chunk for chunk in chunks if chunk.block and chunk.block.whole]
        assert all(len(chunk.tokens) == chunk.block.rows for chunk in whole)
        assert sum(len(chunk.tokens) for chunk in chunks if chunk not in whole) <= self.params.step_tokens
        assert len({chunk.sequence for chunk in chunks}) == len(chunks) <= self.params.slots
        assert sum(chunk.outputs for chunk in chunks) <= self.params.outputs
        self.done_s = self.now_s + self.cost_s(chunks)
        if not self.asynchronous:
            self.now_s = self.done_s
        self.undoable = [0] * self.params.sequences
        outputs = self.outputs = []
        for chunk in chunks:
            cells = self.cells[chunk.sequence]
            assert chunk.tokens and chunk.start == len(cells)
            assert self.traits.rewinds or self.state[chunk.sequence] == tuple(cell.token for cell in cells)
            assert {token < 0 for token in chunk.tokens} == {bool(chunk.block)}
            on_grid = chunk.block and chunk.block.columns
            indexes = [chunk.block.start] * len(chunk.tokens) if on_grid else range(chunk.start, chunk.end)
            cells += (Cell(token, at - chunk.lag) for token, at in zip(chunk.tokens, indexes, strict=True))
            last_pass = all(len(later.tokens) == len(chunk.tokens) for later in chunks[chunks.index(chunk) :])
            if len(chunk.tokens) <= self.traits.rollback_tokens + 1 and (
                last_pass or not self.traits.recurrent
            ):
                self.undoable[chunk.sequence] = len(chunk.tokens) - 1
            self.state[chunk.sequence] += tuple(chunk.tokens)
            held = [cell.token for cell in cells]
            ends = range(len(held) - chunk.outputs + 1, len(held) + 1)
            outputs.append([logits_after(held[:end], self.ends) for end in ends])
        assert self.used_cells <= self.params.pool_tokens

    def wait(self, chunks):
        self.now_s = max(self.now_s, self.done_s)
        return self.outputs

    def carry_out(self, operation):
        match operation:
            case Trim(sequence, tokens, lag):
                undone, undoable = len(self.state[sequence]) - tokens, self.undoable[sequence]
                assert self.traits.rewinds or not tokens or 0 <= undone <= undoable
                self.undoable[sequence] = 0
                self.cells[sequence] = before(self.cells[sequence], tokens - lag)
                assert len(self.cells[sequence]) == tokens
                self.state[sequence] = self.state[sequence][:tokens]
            case Share(source, sequence, tokens, lag):
                assert not self.cells[sequence] and 0 < tokens <= len(self.cells[source])
                self.cells[sequence] = before(self.cells[source], tokens - lag)
                assert len(self.cells[sequence]) == tokens
                self.state[sequence] = ("the source's latest state, until a checkpoint replaces it",)
            case Save(sequence, key, checkpoint):
                held = None if checkpoint else self.cells[sequence].copy()
                self.saved[key] = held, self.state[sequence]
            case Restore(sequence, key, checkpoint):
                held, self.state[sequence] = self.saved[key]
                assert checkpoint == (held is None)
                if not checkpoint:
                    assert not self.cells[sequence]
                    self.cells[sequence] = [replace(cell) for cell in held]
            case Forget(key):
                del self.saved[key]


class Bench:
    """The worker's loop on a fake runner and a fake clock, with a record of all that happened."""

    def __init__(
        self,
        slots=2,
        context=4096,
        pool=None,
        spares=2,
        step=512,
        host=10**6,
        traits=DENSE,
        ends=False,
        **given,
    ):
        self.cost_s = given.pop("cost_s", cpu_cost_s)
        self.params = EngineParams(
            slots,
            context,
            pool or slots * context,
            slots + spares,
            step,
            host_cache_bytes=host,
            draft_rows=given.pop("draft_rows", 0),
        )
        self.foresight, self.draft_s = given.pop("foresight", None), given.pop("draft_s", 0.0)
        costs, self.asynchronous = given.pop("costs", None), given.pop("asynchronous", False)
        self.policy = Policy.of(Settings(**given))
        self.jobs, self.finished, self.cached, self.plans = {}, {}, {}, []
        self.replies, self.times = defaultdict(list), defaultdict(list)
        self.pauses, self.computed = defaultdict(int), defaultdict(int)
        self.drafted, self.accepted = defaultdict(int), defaultdict(int)
        self.cancelled, self.inbox, self.next_turns = set(), deque(), {}
        self.start_worker(FakeRunner(self.params, traits, ends, self.cost_s, costs=costs))

    def start_worker(self, runner):
        self.runner, runner.asynchronous = runner, self.asynchronous
        runner.draft_sources = [Seer(runner, self.foresight, self.draft_s)] if self.foresight else []
        self.loop = Loop(self, runner, self.params, self.policy, lambda: runner.now_s)
        self.scheduler = self.loop.scheduler

    @property
    def now_s(self):
        return self.runner.now_s

    def crash(self, suspects=()):
        """A new worker takes over, as the engine would have it."""
        self.inbox.clear()
        self.start_worker(
            FakeRunner(self.params, self.runner.traits, self.runner.ends, self.cost_s, self.now_s)
        )
        for name in self.jobs.keys() - self.finished.keys() - self.cancelled:
            said = tuple(self.replies[name])
            self.inbox.append(
                replace(self.jobs[name], reply=said, alone_until=len(said) + 4 * (name in suspects))
            )
        self.inbox = deque(sorted(self.inbox, key=lambda job: list(self.jobs).index(job.id)))

    def cancel(self, name):
        self.cancelled.add(name)
        self.inbox.append(Cancel(name))

    def read_ahead(self, name, tokens, guessed=False):
        self.next_turns[name] = tuple(tokens)
        self.inbox.append(ReadAhead(name, NextTurn(tuple(tokens), guessed)))

    def idle(self):
        """Until there is nothing more to read ahead."""
        self.step()
        self.run(until=lambda: not self.plans[-1].chunks)

    # The loop's line to its engine.

    def receive(self, timeout_s=None):
        if self.inbox:
            return self.inbox.popleft()
        self.runner.now_s += timeout_s or 0
        return None

    def send(self, report):
        self.record(report.changes)

    def interrupt(self):
        pass

    def submit(self, name, prompt, reply=8, request_class="chat", owner="home", weight=1.0, **more):
        """A number as the prompt stands for that many tokens that no other prompt has."""
        if isinstance(prompt, int):
            prompt = [100 + len(self.jobs)] * prompt
        if not isinstance(prompt, Prompt):
            prompt = Prompt(tuple(prompt))
        more.setdefault("sampling", GREEDY)
        self.jobs[name] = Job(name, prompt, Owner(owner, weight=weight), request_class, reply, **more)
        self.inbox.append(self.jobs[name])

    def step(self, count=1):
        for _ in range(count):
            self.loop.step()
            wait([sampler for _, sampler in self.loop._executor._preparing.values()])  # a grammar's thread
            self.plans.append(self.loop._last_plan)
            assert not (self.plans[-1].reads_ahead and (self.waiting or self.scheduler.running))
            self.record(self.scheduler.take_changes())  # the loop would report them as its next step begins
            # With windows the ledger errs on the safe side, and it is ahead of a draft yet to be undone.
            if not self.runner.traits.window_tokens and not self.plans[-1].drafts:
                assert self.scheduler.cache.used_cells == self.runner.used_cells
                assert self.scheduler.cache.positions() == self.runner.positions()

    def record(self, changes):
        for change in changes:
            match change:
                case Started(name, _, cached_tokens):
                    self.cached.setdefault(name, cached_tokens)
                case Advanced(request_id=name, rows=rows, tokens=tokens):
                    self.drafted[name] += change.drafted
                    self.accepted[name] += change.accepted
                    self.computed[name] += rows
                    self.replies[name] += [token.id for token in tokens]
                    self.times[name] += [self.now_s] * len(tokens)
                case Paused(name):
                    self.pauses[name] += 1
                case Finished(name, reason):
                    self.finished[name] = reason

    @property
    def waiting(self):
        """The jobs that have no slot, those that the loop has yet to hear of included."""
        return [request.job for request in self.scheduler.waiting] + [
            j for j in self.inbox if isinstance(j, Job)
        ]

    def run(self, until=None, each_step=lambda: None, most_steps=20_000):
        until = until or (
            lambda: (
                not (
                    self.inbox
                    or self.loop._executor.preparing
                    or self.scheduler.waiting
                    or self.scheduler.running
                )
            )
        )
        for _ in range(most_steps):
            if until():
                return
            each_step()
            self.step()
        raise AssertionError("it never ended")

    def ask(self, name, *arguments, **more):
        """Run one request to its end, and give the conversation so far."""
        self.submit(name, *arguments, **more)
        self.run(until=lambda: name in self.finished)
        return [*self.jobs[name].prompt.tokens, *self.replies[name]]

    def longest_pause_s(self, name):
        times = self.times[name]
        return max(later - earlier for earlier, later in pairwise(times))

    def assert_replies_are_solo_replies(self):
        for name, job in self.jobs.items():
            expected = solo_reply(job, self.params.context_tokens, self.runner.ends)
            assert self.replies[name] == (
                expected if name in self.finished else expected[: len(self.replies[name])]
            )
