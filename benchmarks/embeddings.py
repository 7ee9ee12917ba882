"""Embedding throughput beside llama-server's, and what a file's chunks sent at once do to a voice command.

Both servers get the same file, threads and texts, and take turns run by run. Use a quiet machine.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import httptools
import platformdirs
import uvloop

from benchmarks.peers.build import build_llama_server
from benchmarks.peers.servers import environment_without, serving
from benchmarks.voice import Voice
from homeserve.config.settings import Settings
from homeserve.daemon.connections import raise_file_limit
from homeserve.hardware.host import count_cores
from homeserve.loadgen.server import Server
from homeserve.loadgen.text import prose
from homeserve.models.locate import fetch_model
from homeserve.tuning.launcher import free_port, private_daemon

NAME = "search"
# Texts, characters in each, texts in a request, requests at once. None is all of them.
SHAPES: dict[str, tuple[int, int, int, int | None]] = {
    "chunks, 32 a request": (256, 1000, 32, 2),
    "chunks, 1 a request, 16 at once": (256, 1000, 1, 16),
    "sentences, 64 a request": (1024, 100, 64, 2),
}
PEER_FLAGS = ("-np 1 -b 512 -ub 512", "-np 4 -kvu -b 512 -ub 512", "-np 16 -kvu -b 2048 -ub 2048")
"""llama-server is credited with the best of these for each shape."""
LEAST_RATIO = 0.95


@dataclass(frozen=True, slots=True)
class Embedded:
    tokens: int
    failed: int
    duration_s: float


async def post(url: str, texts: list[str]) -> int | None:
    """The tokens embedded, or None. A bare socket, since a client library would take a core of its own."""
    address, body = urlsplit(url), json.dumps({"model": NAME, "input": texts}).encode()
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    writer.write(f"{head}Content-Type: application/json\r\nConnection: close\r\n\r\n".encode() + body)
    answer = bytearray()

    class Collector:
        on_body = answer.extend

    with contextlib.closing(writer):
        httptools.HttpResponseParser(Collector()).feed_data(await reader.read())
    reply = json.loads(answer or b"{}")
    return int(reply["usage"]["prompt_tokens"]) if len(reply.get("data", ())) == len(texts) else None


async def embed(url: str, texts: list[str], per_request: int, at_once: int | None) -> Embedded:
    batches = [texts[start : start + per_request] for start in range(0, len(texts), per_request)]
    backlog, began_s = iter(batches), time.monotonic()

    async def client() -> list[int | None]:
        return [await post(url, batch) for batch in backlog]

    by_client = await asyncio.gather(*(client() for _ in range(at_once or len(batches))))
    counts = [count for each in by_client for count in each]
    return Embedded(sum(filter(None, counts)), counts.count(None), time.monotonic() - began_s)


def texts_of(count: int, characters: int) -> list[str]:
    return [prose(f"text {n}", characters) for n in range(count)]


@contextlib.asynccontextmanager
async def homeserve(chat_model: str, embedder: Path, threads: int) -> AsyncIterator[str]:
    config = {"model": chat_model, "device": "cpu", "threads": threads, "models": {NAME: str(embedder)}}
    async with private_daemon(Settings.model_validate(config)) as daemon:
        yield daemon.url


@contextlib.asynccontextmanager
async def llama_server(program: Path, embedder: Path, threads: int, flags: str) -> AsyncIterator[str]:
    url = f"http://127.0.0.1:{(port := free_port())}"
    flags += f" --embeddings --host 127.0.0.1 --port {port} --offline --device none -t {threads}"
    command = [str(program), "-m", str(embedder), *flags.split()]
    async with serving(command, environment_without("LLAMA_"), f"{url}/health"):
        yield url


async def tokens_per_s(server: contextlib.AbstractAsyncContextManager[str], scale: float) -> list[float]:
    """For each shape."""
    async with server as url:
        await embed(url, texts_of(8, 1000), 4, 1)
        rates = []
        for count, characters, per_request, at_once in SHAPES.values():
            done = await embed(url, texts_of(round(count * scale), characters), per_request, at_once)
            if done.failed:
                raise SystemExit(f"{done.failed} requests to {url} failed.")
            rates.append(done.tokens / done.duration_s)
        return rates


async def compare(given: argparse.Namespace, embedder: Path) -> None:
    program = given.llama_server or build_llama_server(given.cache, given.threads)
    ours: list[list[float]] = []
    theirs: dict[str, list[list[float]]] = {flags: [] for flags in PEER_FLAGS}
    for _ in range(given.runs):
        ours.append(await tokens_per_s(homeserve(given.chat_model, embedder, given.threads), given.scale))
        for flags, runs in theirs.items():
            runs.append(
                await tokens_per_s(llama_server(program, embedder, given.threads, flags), given.scale)
            )
    print(f"Tokens a second, median of {given.runs}. The target is {LEAST_RATIO}×.")
    for index, shape in enumerate(SHAPES):
        own = statistics.median(run[index] for run in ours)
        best, flags = max((statistics.median(run[index] for run in runs), f) for f, runs in theirs.items())
        print(
            f"  {shape:<33}homeserve {own:>7,.0f}  llama-server {best:>7,.0f}  {own / best:.2f}×  ({flags})"
        )


async def flood(given: argparse.Namespace, embedder: Path) -> None:
    async with homeserve(given.chat_model, embedder, given.threads) as url, Server(url) as server:
        await embed(url, texts_of(8, 1000), 4, 1)
        voice = await Voice.alone(server)
        sending = asyncio.create_task(embed(url, texts_of(given.chunks, 1000), 1, None))
        await asyncio.sleep(0.05)  # the first command comes while the connections are still arriving
        done = await voice.speak_during(sending)
    succeeded = given.chunks - done.failed
    print(f"{succeeded:,} of {given.chunks:,} chunks sent at once succeeded, in {done.duration_s:.1f} s.")
    print(voice.report())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    add = parser.add_argument
    add("--only", choices=("throughput", "flood"))
    add("--embedder", default="all-minilm", help="as `homeserve pull` takes it (%(default)s)")
    add("--chat-model", default="starter", help="the one that answers the voice commands (%(default)s)")
    add("--threads", type=int, default=count_cores(Path("/")), help="for every server (one a core)")
    add("--runs", type=int, default=3, help="of each server's throughput (3)")
    add("--scale", type=float, default=1.0, help="fewer texts for throughput, for a slow embedder")
    add("--chunks", type=int, default=1000, help="sent at once (1000)")
    add("--llama-server", type=Path, metavar="PATH", help="else the peer benchmark's own build")
    add("--cache", type=Path, default=platformdirs.user_cache_path("homeserve") / "peers", metavar="DIR")
    given = parser.parse_args()
    raise_file_limit()
    embedder = fetch_model(given.embedder, kinds=["embedding"])
    if given.only != "flood":
        uvloop.run(compare(given, embedder))
    if given.only != "throughput":
        uvloop.run(flood(given, embedder))


if __name__ == "__main__":
    main()
