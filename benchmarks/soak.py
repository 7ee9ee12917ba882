"""50,000 requests against a private daemon whose worker is killed 50 times, each held against its solo run.

    python -m benchmarks.soak [--shapes dense window hybrid] [--requests N] [--kills N]

It prints a verdict for each shape, and exits with 1 unless every reply equals its solo run, nothing failed,
nothing is left in the ledger, and memory stayed flat. Weights and cache are f32, since with anything coarser
a batch's shape changes the rounding enough to change a token. The window shape stays inexact even so, because
llama.cpp looks its GELU up in an f16 table. There a reply may part from its solo run at a near tie.
"""

import argparse
import asyncio
import json
import random
import re
import string
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import httpx
import psutil

from homeserve.values.jobs import REQUEST_CLASSES
from tests.support import shaped
from tests.support.daemon import Daemon, running_daemon
from tests.support.wire import CHAT, chunks_of, deltas_of

SHAPES = ("dense", "window", "hybrid")
QUEUE, CLIENTS, ROUND, BURST = 8, 8, 500, 40
KILLED_SHARE = 0.75
"""Kills fall in this first part, so that the last worker lives long enough to show a leak."""
GROWTH_LIMIT_MB = 5
GOOD_OUTCOMES = {"equal", "near_tie", "too_long", "hung_up", "queue_full"}
NEAR_TIE_LOGITS = {"window": 0.002}
SETTINGS = {
    "limits": {"slots": 4, "context": 256, "pool": 512, "queue_length": QUEUE},
    "memory": {"host_cache_bytes": 4 * 2**20, "kv_type": "f32"},
}
_MOST_EXCUSED = 10
_FAULT = re.compile(
    r"The cache was lost|The ledger and llama.cpp disagree|The engine (?!was ended by SIGKILL).*"
)
_SYSTEM_PROMPTS = ("Be brief.", "Be kind. " * 3, "Run the house. " * 4)
_LETTERS = string.ascii_lowercase[:16]
_TOWARD_LETTERS = {shaped.FIRST_BYTE_TOKEN + ord(letter): 6 for letter in _LETTERS}
"""Random bytes would mostly arrive as U+FFFD, which would hide a wrong token and never match a stop."""


class Answer(NamedTuple):
    ending: str
    """The finish reason, or the error's code."""
    text: str = ""
    tokens: int = 0


def made_up(rng: random.Random) -> dict[str, Any]:
    def text(length: int) -> str:
        return "".join(rng.choices(_LETTERS, k=length))

    prompt = text(rng.choice([4] * 28 + [24] * 8 + [110] * 3 + [300]))
    body = {
        "messages": [
            {"role": "system", "content": rng.choice(_SYSTEM_PROMPTS)},
            {"role": "user", "content": prompt},
        ],
        "max_tokens": rng.choice([1, 4, 4, 8, 8, 16, 16, 64]),
        "seed": rng.randrange(2**31),
        "temperature": rng.choice([0, 0.8, 1.2]),
        "logit_bias": _TOWARD_LETTERS,
    }
    if rng.random() < 0.4:
        body |= rng.choice([{"repeat_penalty": 1.3}, {"presence_penalty": 0.7, "frequency_penalty": 0.4}])
    if rng.random() < 0.2:
        body["max_tokens"] = 48  # past the keys, which are forced, and mostly to the end
        fields = {"room": {"enum": [text(4), text(5)]}, "note": {"type": "string", "maxLength": 8}}
        schema = {
            "type": "object",
            "properties": fields,
            "required": list(fields),
            "additionalProperties": False,
        }
        return body | {
            "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        }
    return body | {"ignore_eos": True, "stop": [text(2) for _ in range(24)] if rng.random() < 0.4 else []}


def read_answer(response: httpx.Response) -> Answer:
    if not response.is_success:
        return Answer(response.json()["error"]["code"])
    if "event-stream" not in response.headers["content-type"]:
        [choice], usage = response.json()["choices"], response.json()["usage"]
        return Answer(choice["finish_reason"], choice["message"]["content"] or "", usage["completion_tokens"])
    chunks, done = chunks_of(response.text)
    if errors := [chunk["error"]["code"] for chunk in chunks if "error" in chunk]:
        return Answer(errors[0])
    endings = [
        choice["finish_reason"] for chunk in chunks for choice in chunk["choices"] if choice["finish_reason"]
    ]
    if not (done and endings):
        return Answer("cut_short")
    return Answer(endings[0], "".join(deltas_of(chunks, "content")), chunks[-1]["usage"]["completion_tokens"])


def solo_answers(model: Path, folder: Path, bodies: list[dict[str, Any]]) -> list[Answer]:
    """One at a time, from another daemon, with no drafts."""
    with running_daemon(model, folder, SETTINGS) as daemon:
        plain = {"X-Homeserve-Speculation": "off"}
        return [
            read_answer(daemon.http.post(CHAT, json=body | {"model": "any"}, headers=plain))
            for body in bodies
        ]


def nudged(body: dict[str, Any], logits: float) -> list[dict[str, Any]]:
    """The request with each letter in turn favoured a little. One of them tips a near tie the other way."""
    return [
        body | {"logit_bias": _TOWARD_LETTERS | {token: bias + logits}}
        for token, bias in _TOWARD_LETTERS.items()
    ]


@dataclass
class Soak:
    daemon: Daemon
    client: httpx.AsyncClient
    expected: list[tuple[dict[str, Any], Answer]]
    rng: random.Random
    outcomes: Counter[str] = field(default_factory=Counter)
    differences: Counter[tuple[int, Answer]] = field(default_factory=Counter)
    """By the request's place in `expected`, and what it got instead."""
    kills: int = 0
    memory_mb: list[tuple[float, float]] = field(default_factory=list)
    """Of the HTTP process and the worker, after each round."""

    async def run(self, requests: int, kills: int) -> None:
        moments = sorted(self.rng.sample(range(int(KILLED_SHARE * requests)), kills))
        killing = asyncio.create_task(self._kill_after(moments))
        for first in range(0, requests, ROUND):
            burst = min(BURST, requests - first)
            steady = iter(range(min(ROUND, requests - first) - burst))
            await asyncio.gather(*(self._drain(steady) for _ in range(CLIENTS)))
            await asyncio.gather(*(self._drain(range(1)) for _ in range(burst)))
            with suppress(psutil.NoSuchProcess):
                pids = self.daemon.process.pid, await self._worker_pid()
                http, worker = (psutil.Process(pid).memory_info().rss / 1e6 for pid in pids)
                self.memory_mb.append((http, worker))
        await killing

    async def _drain(self, turns: Iterable[int]) -> None:
        for _ in turns:
            outcome = await self._ask()
            self.outcomes[outcome] += 1

    async def _ask(self) -> str:
        rng = self.rng
        body, solo = self.expected[index := rng.randrange(len(self.expected))]
        sent = body | {"model": f"any:{rng.choice(REQUEST_CLASSES)}"}
        if rng.random() < 0.7:
            sent |= {"stream": True, "stream_options": {"include_usage": True}}
        patience_s = rng.uniform(0, 0.1) if rng.random() < 0.05 else None
        try:
            answer = read_answer(await asyncio.wait_for(self.client.post(CHAT, json=sent), patience_s))
        except TimeoutError:
            return "hung_up"
        except httpx.HTTPError as error:
            return type(error).__name__
        if answer == solo and solo.ending in ("stop", "length"):
            return "equal"
        if answer.ending not in ("stop", "length"):
            return "too_long" if answer == solo == Answer("context_length_exceeded") else answer.ending
        self.differences[index, answer] += 1
        return "different"

    async def _kill_after(self, moments: list[int]) -> None:
        """A worker may be in a step, between two, or still loading."""
        killed = set[int]()
        for moment in moments:
            while self.outcomes.total() < moment or (pid := await self._worker_pid()) in killed:
                await asyncio.sleep(self.rng.uniform(0, 0.1))
            psutil.Process(pid).kill()
            killed.add(pid)
            self.kills += 1

    async def _worker_pid(self) -> int:
        while not (pid := (await asyncio.to_thread(self.daemon.status))["worker_pid"]):
            await asyncio.sleep(0.05)
        return int(pid)

    def excuse_near_ties(self, model: Path, folder: Path, logits: float) -> None:
        """Only those replies that a solo run gives whole, once a letter is favoured by so little."""
        for number, ((index, answer), count) in enumerate(self.differences.most_common(_MOST_EXCUSED)):
            if answer in solo_answers(model, folder / str(number), nudged(self.expected[index][0], logits)):
                del self.differences[index, answer]
                self.outcomes += Counter(near_tie=count)
                self.outcomes -= Counter(different=count)

    def growth_mb(self) -> tuple[float, float]:
        """The HTTP process's over the second half, and the last worker's from a while after it began."""
        http, worker = zip(*self.memory_mb, strict=True)
        settled = int((KILLED_SHARE + 0.05) * len(worker))
        return http[-1] - http[len(http) // 2], worker[-1] - worker[settled]


async def soak(
    daemon: Daemon, expected: list[tuple[dict[str, Any], Answer]], arguments: argparse.Namespace
) -> Soak:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=CLIENTS)
    async with httpx.AsyncClient(base_url=daemon.url, timeout=120, limits=limits, trust_env=False) as client:
        run = Soak(daemon, client, expected, random.Random(arguments.seed))
        await run.run(arguments.requests, arguments.kills)
    return run


def judge(shape: str, folder: Path, arguments: argparse.Namespace) -> bool:
    with mock.patch.object(shaped, "kind", return_value=shaped.F32):
        model = shaped.write_shape(f"tiny-{shape}", folder / "tiny.gguf", shaped.Vocabulary())
    rng, began_s = random.Random(arguments.seed), time.monotonic()
    bodies = [made_up(rng) for _ in range(arguments.distinct)]
    expected = list(zip(bodies, solo_answers(model, folder / "solo", bodies), strict=True))
    with running_daemon(model, folder / "soak", SETTINGS) as daemon:
        run = asyncio.run(soak(daemon, expected, arguments))
        daemon.wait_for(lambda: not daemon.status()["requests"])
        status = daemon.status()
        faults = Counter(_FAULT.findall(daemon.log()))
    if shape in NEAR_TIE_LOGITS:
        run.excuse_near_ties(model, folder / "ties", NEAR_TIE_LOGITS[shape])

    totals, (http_mb, worker_mb) = status["totals"], run.growth_mb()
    misses = sorted(run.outcomes.keys() - GOOD_OUTCOMES)
    misses += ["most requests were not answered"] * (2 * run.outcomes["equal"] < arguments.requests)
    misses += ["workers died unkilled"] * (totals["restarts"] > run.kills)
    misses += [f"{count} times in the log: {fault}" for fault, count in faults.items()]
    misses += ["cells still held"] * bool(status["pool"]["active_tokens"])
    misses += ["memory grew"] * (max(http_mb, worker_mb) > GROWTH_LIMIT_MB)
    print(f"tiny-{shape}: {'MISSED ' + ', '.join(misses) if misses else 'met'}")
    print("    " + ", ".join(f"{count:,} {outcome}" for outcome, count in run.outcomes.most_common()))
    print(
        f"    {run.kills} kills, {totals['restarts']} restarts, {totals['pauses']:,} pauses; memory grew by "
        f"{http_mb:.1f} MB (HTTP) and {worker_mb:.1f} MB (worker); {time.monotonic() - began_s:.0f} s",
        flush=True,
    )
    for (index, answer), count in run.differences.most_common(3):
        body, solo = expected[index]
        print(f"    {count:,} times {answer} instead of {solo}\n      {json.dumps(body)}")
    return not misses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--distinct", type=int, default=300, help="how many different requests are repeated")
    parser.add_argument("--seed", type=int, default=0)
    arguments, held = parser.parse_args(), True
    for shape in arguments.shapes:
        with tempfile.TemporaryDirectory() as folder:
            held &= judge(shape, Path(folder), arguments)
    return int(not held)


if __name__ == "__main__":
    sys.exit(main())
