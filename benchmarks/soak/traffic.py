"""The soak's clients. They send the cases in random order, and compare each answer with its solo run."""

import asyncio
import random
from collections import Counter
from collections.abc import Iterable

import httpx

from benchmarks.soak.cases import Answer, Case, make_body, read_answer
from homeserve.values.jobs import REQUEST_CLASSES

CLIENTS = 8
_BURST_SHARE = 0.08
_VISIT_REQUESTS = 20


class Traffic:
    def __init__(self, client: httpx.AsyncClient, solo: dict[Case, Answer], rng: random.Random) -> None:
        self.outcomes: Counter[str] = Counter()
        self.equal: Counter[str] = Counter()
        """How many answers in each group of cases equalled their solo runs."""
        self.differences: Counter[tuple[Case, Answer]] = Counter()
        self._client, self._solo, self._rng = client, solo, rng
        self._second = [case for case in solo if case.group == "second model"]
        self._usual = [case for case in solo if case.group != "second model"]
        self._visit_left = 0
        self._open: set[asyncio.Task[str]] = set()

    async def send_round(self, requests: int) -> None:
        """Send most of them from a few steady clients, and the rest all at once."""
        burst = round(_BURST_SHARE * requests)
        steady = iter(range(requests - burst))
        await asyncio.gather(*(self._send_in_turn(steady) for _ in range(CLIENTS)))
        await asyncio.gather(*(self._send_in_turn(range(1)) for _ in range(burst)))

    def visit_second_model(self) -> None:
        """Send half of the next few requests to the second model, so that both chat models have work."""
        self._visit_left = _VISIT_REQUESTS

    async def send_new_picture(self) -> None:
        """Give the reader and the encoder work. The cases' own pictures are soon all cached."""
        case, answer = Case("picture", make_body("picture", self._rng)), Answer("queue_full")
        while answer.ending == "queue_full":
            answer = read_answer(await self._client.post(case.path, json=case.body))
        self.outcomes["new_picture" if answer.completed else answer.ending] += 1

    async def wait_until_answered(self, count: int) -> None:
        while self.outcomes.total() < count:
            await asyncio.sleep(self._rng.uniform(0, 0.1))

    async def wait_for_open_requests(self) -> None:
        """Return when those that are open now have ended."""
        if self._open:
            await asyncio.wait(self._open)

    async def _send_in_turn(self, turns: Iterable[int]) -> None:
        for _ in turns:
            self._open.add(request := asyncio.create_task(self._send(self._next_case())))
            outcome = await request
            self._open.remove(request)
            self.outcomes[outcome] += 1

    def _next_case(self) -> Case:
        self._visit_left = max(self._visit_left - 1, 0)
        return self._rng.choice(self._second if self._visit_left % 2 else self._usual)

    async def _send(self, case: Case) -> str:
        """Return the outcome's name."""
        rng, solo = self._rng, self._solo[case]
        body = case.body | {"model": f"{case.body['model']}:{rng.choice(REQUEST_CLASSES)}"}
        if case.group != "embedding" and rng.random() < 0.7:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        hang_up_s = rng.uniform(0, 0.1) if rng.random() < 0.05 else None
        try:
            answer = read_answer(await asyncio.wait_for(self._client.post(case.path, json=body), hang_up_s))
        except TimeoutError:
            return "hung_up"
        except httpx.HTTPError as error:
            return type(error).__name__
        if not answer.completed:
            return "too_long" if answer == solo == Answer("context_length_exceeded") else answer.ending
        if answer.matches(solo):
            self.equal[case.group] += 1
            return "equal"
        self.differences[case, answer] += 1
        return "different"
