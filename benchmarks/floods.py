"""Flood a private daemon before its scheduler, and watch its memory and a voice command's first token.

    python -m benchmarks.floods [--floods bodies prompts schemas idle] [--scale 0.2]

It prints a line for each case, and exits with 1 if any missed a target. Times need a quiet machine; outcomes
and memory do not.
"""

import argparse
import http.client
import itertools
import json
import math
import resource
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from benchmarks.footprint import peak_mb
from homeserve.access.keys import KeyStore, Rights
from homeserve.loadgen.text import prose
from homeserve.models.locate import fetch_model
from tests.support.daemon import Daemon, running_daemon
from tests.support.shaped import write_shape
from tests.support.wire import CHAT, saying

PEAK_LIMIT_MB, AFTER_LIMIT_MB = 300, 120
SLOWDOWN, SLACK_S = 3, 0.1
"""Voice's first token may take this many times its time alone, plus this."""
FILE_LIMIT, IDLE_CONNECTIONS = 1024, 1100
CLEAR_OUTCOMES = {"completed", "queue_full", "context_length_exceeded"}
_PROBES_ALONE, _PROBE_GAP_S, _SETTLE_S, _TIMEOUT_S = 9, 0.05, 2.0, 300
_SETTINGS = {"limits": {"slots": 4, "context": 4096}}


def constrained(text: str, fields: list[str]) -> dict[str, Any]:
    schema = {
        "type": "object",
        "properties": {name: {"type": "string"} for name in fields},
        "required": fields,
    }
    named = {"name": "form", "schema": schema}
    return {**saying(text), "response_format": {"type": "json_schema", "json_schema": named}}


def encoded(body: dict[str, Any]) -> bytes:
    return json.dumps(body | {"max_tokens": 4}).encode()


def bodies(count: int) -> list[bytes]:
    text = prose("body", 64 * 1024 - 64) + " "
    return [encoded(saying(text * 128))] * count  # just under 8 MiB


def prompts(count: int) -> list[bytes]:
    return [encoded(saying(prose(f"prompt {n}", 90_000))) for n in range(count)]


def schemas(count: int) -> list[bytes]:
    return [
        encoded(constrained("Fill it in.", [f"form{n}_line{i}" for i in range(1500)])) for n in range(count)
    ]


FLOODS: dict[str, tuple[Callable[[int], list[bytes]], int]] = {
    "bodies": (bodies, 100),
    "prompts": (prompts, 60),
    "schemas": (schemas, 6),
}


@dataclass(frozen=True)
class Sender:
    """Plain blocking sockets, which leave the cores and the interpreter's lock to others while they send."""

    address: str
    key: str
    request_class: str | None

    def connect(self) -> closing[http.client.HTTPConnection]:
        return closing(http.client.HTTPConnection(self.address, timeout=_TIMEOUT_S))

    def send(self, body: bytes) -> tuple[str, float]:
        """The outcome, and the seconds until the first token or the refusal."""
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        headers |= {"X-Homeserve-Class": self.request_class} if self.request_class else {}
        began_s = time.perf_counter()
        try:
            with self.connect() as connection:
                connection.request("POST", CHAT, body, headers)
                response = connection.getresponse()
                answer = json.load(response)
        except (OSError, http.client.HTTPException, ValueError) as error:
            return type(error).__name__, time.perf_counter() - began_s
        return "completed" if response.status == 200 else answer["error"][
            "code"
        ], time.perf_counter() - began_s


@dataclass
class Voice:
    """A command that wants one token, so that its whole time is its first token's."""

    sender: Sender
    structured: bool = False
    alone_s: float = 0
    beside: list[tuple[str, float]] = field(default_factory=list)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def speak(self) -> tuple[str, float]:
        text = prose(f"voice {next(self._numbers)}", 60)
        body = constrained(text, ["device", "action"]) if self.structured else saying(text)
        return self.sender.send(json.dumps(body | {"max_tokens": 1}).encode())

    def time_alone(self) -> None:
        self.speak()
        time.sleep(_SETTLE_S)  # for the warming up that a daemon does when it first falls idle
        self.alone_s = statistics.median(self.speak()[1] for _ in range(_PROBES_ALONE))

    def speak_beside(self) -> None:
        self.beside.append(self.speak())
        time.sleep(_PROBE_GAP_S)

    def verdict(self, *, timed: bool = True) -> tuple[str, list[str]]:
        """The figures, and what missed."""
        outcomes, times_s = zip(*self.beside, strict=True)
        limit_s = SLOWDOWN * self.alone_s + SLACK_S
        figures = (
            f"voice {1000 * self.alone_s:.0f} ms alone, {1000 * statistics.median(times_s):.0f} median and "
            f"{1000 * max(times_s):.0f} worst of {len(times_s)}" + f" (limit {1000 * limit_s:.0f})" * timed
        )
        misses = [f"voice got {outcome}" for outcome in set(outcomes) - {"completed"}]
        return figures, misses + ["voice's time"] * (timed and max(times_s) > limit_s)


@contextmanager
def fresh_daemon(model: Path) -> Iterator[tuple[Daemon, str, list[str]]]:
    """The daemon, its address, and two keys."""
    with tempfile.TemporaryDirectory() as name:
        keys = [KeyStore(Path(name, "state")).add(app, Rights()) for app in ("flood", "speaker")]
        with running_daemon(model, Path(name), _SETTINGS) as daemon:
            yield daemon, urlsplit(daemon.url).netloc, keys


def flood(
    model: Path, requests: list[bytes], *, labelled: bool, same_key: bool, structured: bool
) -> tuple[str, list[str]]:
    with fresh_daemon(model) as (daemon, address, keys), ThreadPoolExecutor(len(requests) + 1) as pool:
        flooder = Sender(address, keys[0], "background" if labelled else None)
        voice = Voice(Sender(address, keys[not same_key], "voice" if labelled else None), structured)
        voice.time_alone()
        sending = [pool.submit(flooder.send, body) for body in requests]
        while not (voice.beside and all(future.done() for future in sending)):
            voice.speak_beside()
        time.sleep(_SETTLE_S)
        process = psutil.Process(daemon.process.pid)
        peak, after = peak_mb(process), process.memory_info().rss / 1e6
        children = sum(child.memory_info().rss for child in process.children(recursive=True)) / 1e6
    outcomes = Counter(future.result()[0] for future in sending)
    figures, misses = voice.verdict()
    misses += [f"the flood got {outcome}" for outcome in outcomes.keys() - CLEAR_OUTCOMES]
    misses += ["peak memory"] * (peak >= PEAK_LIMIT_MB) + ["memory afterwards"] * (after >= AFTER_LIMIT_MB)
    got = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    memory = f"HTTP process {peak:.0f} MB at most, {after:.0f} after (children {children:.0f})"
    return f"{figures}; {memory}; {got} in {max(f.result()[1] for f in sending):.0f} s", misses


def idle(model: Path) -> tuple[str, list[str]]:
    """Half of the connections are silent, and half have sent part of a head."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * IDLE_CONNECTIONS, hard), hard))
    with fresh_daemon(model) as (daemon, address, keys), ExitStack() as held:
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (FILE_LIMIT, FILE_LIMIT))
        voice = Voice(Sender(address, keys[1], "voice"))
        voice.time_alone()
        host, _, port = address.partition(":")
        for number in range(IDLE_CONNECTIONS):
            connection = held.enter_context(socket.create_connection((host, int(port))))
            if number % 2:
                connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: {host}\r\n".encode())
        health = health_status(voice.sender)
        for _ in range(_PROBES_ALONE):
            voice.speak_beside()
    figures, misses = voice.verdict(timed=False)
    return f"/health {health}; {figures}", misses + ["/health"] * (health != "200")


def health_status(sender: Sender) -> str:
    try:
        with sender.connect() as connection:
            connection.request("GET", "/health")
            return str(connection.getresponse().status)
    except (OSError, http.client.HTTPException) as error:
        return type(error).__name__


def play(model: Path, arguments: argparse.Namespace) -> Iterator[tuple[str, str, list[str]]]:
    for name in arguments.floods:
        if name == "idle":
            yield f"{IDLE_CONNECTIONS} idle connections, {FILE_LIMIT} files", *idle(model)
            continue
        make, count = FLOODS[name]
        requests = make(math.ceil(count * arguments.scale))
        # A command with a small schema of its own has to compile it beside the huge ones.
        voices = ("plain", "structured")[: 1 + (name == "schemas")]
        for labels, key, voice in itertools.product(arguments.labels, arguments.keys, voices):
            case = {
                "labelled": labels == "labelled",
                "same_key": key == "same",
                "structured": voice != "plain",
            }
            yield (
                f"{len(requests)} {name}, {labels}, {key} key, {voice} voice",
                *flood(model, requests, **case),
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, choices in (
        ("--floods", (*FLOODS, "idle")),
        ("--labels", ("labelled", "unlabelled")),
        ("--keys", ("other", "same")),
    ):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)
    parser.add_argument("--scale", type=float, default=1.0, help="send this share of each flood")
    parser.add_argument("--model", help="(a tiny shape with the starter's vocabulary, so that no wait hides)")
    arguments, missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as folder:
        model = fetch_model(arguments.model or "starter")
        if not arguments.model:
            model = write_shape("tiny-dense", Path(folder, "tiny.gguf"), model)
        for case, figures, misses in play(model, arguments):
            print(f"{case}: {'MISSED ' + ', '.join(misses) if misses else 'met'}\n    {figures}", flush=True)
            missed |= bool(misses)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
