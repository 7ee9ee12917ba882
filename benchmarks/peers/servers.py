"""The contenders. Each starts fresh on a loopback port, answers one request, and is gone afterwards."""

import asyncio
import contextlib
import os
import subprocess
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from benchmarks.peers.card import Card
from homeserve.config.documents import Document
from homeserve.config.load import resolve
from homeserve.loadgen.sample import PlannedRequest
from homeserve.loadgen.server import Server
from homeserve.loadgen.speed import warm_up
from homeserve.tuning.launcher import LOAD_TIMEOUT_S, free_port, kill_process_tree, private_daemon
from homeserve.values.errors import HomeserveError

_MODEL_NAME = "benchmark"
_SAMPLING = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1.0}
_PEER_CELLS = 16_384
_CONTEXT_TOKENS = 4096
_REQUEST_TIMEOUT_S = 900.0


@dataclass(frozen=True, slots=True)
class Rig:
    """What every contender of one comparison is given."""

    model: Path
    threads: int
    slots: int = 4
    pool_tokens: int | None = None
    """None is room enough for every scenario."""
    context_tokens: int = _CONTEXT_TOKENS
    card: Card | None = None
    """None is the CPU."""


@dataclass(frozen=True, slots=True)
class GreedyRequest(PlannedRequest):
    schema: dict[str, Any] | None = None


class Client(Server):
    """It spells out the sampling settings, so that no server's defaults matter."""

    def __init__(self, url: str, *, labels: bool = True, forces_length: bool = True) -> None:
        super().__init__(url, model=_MODEL_NAME, timeout_s=_REQUEST_TIMEOUT_S, drafts=True)
        self.labels = labels
        self.knows_ignore_eos = forces_length

    def _body(self, request: PlannedRequest) -> dict[str, Any]:
        body = super()._body(request) | _SAMPLING
        if isinstance(request, GreedyRequest):
            body["temperature"] = 0
            if request.schema:
                named = {"name": "reply", "strict": True, "schema": request.schema}
                body["response_format"] = {"type": "json_schema", "json_schema": named}
        return body


@dataclass(frozen=True, slots=True)
class Homeserve:
    profile: str = "household"
    labels: bool = True
    """Whether requests name their class."""
    speculation: str | Mapping[str, str] | None = None
    """None leaves the default."""

    @contextlib.asynccontextmanager
    async def start(self, rig: Rig) -> AsyncIterator[Client]:
        limits = {"slots": rig.slots, "context": rig.context_tokens, "pool": rig.pool_tokens}
        config = {"model": str(rig.model), "profile": self.profile, "device": "cpu", "threads": rig.threads}
        chosen = {"speculation": self.speculation} if self.speculation else {}
        lent = {"gpu": {"remote": [rig.card.lender]}} if rig.card else {}
        document = Document(Path("benchmark.yaml"), {**config, **chosen, **lent, "limits": limits}, {})
        async with (
            private_daemon(resolve(document, {}, {})) as daemon,
            Client(daemon.url, labels=self.labels) as client,
        ):
            await warm_up(client)
            yield client


@dataclass(frozen=True, slots=True)
class LlamaServer:
    program: Path
    batch_tokens: int = 2048
    """`-b`, at its own default."""
    draft_flags: str = ""

    @contextlib.asynccontextmanager
    async def start(self, rig: Rig) -> AsyncIterator[Client]:
        port = free_port()
        device = f"--rpc {rig.card.lender} --device RPC0 -ngl all --fit off" if rig.card else "--device none"
        flags = (
            f"--host 127.0.0.1 --port {port} --offline {device} -t {rig.threads} "
            f"-c {rig.pool_tokens or _PEER_CELLS} -np {rig.slots} -kvu -b {self.batch_tokens}"
        )
        command = [str(self.program), "-m", str(rig.model), *flags.split(), *self.draft_flags.split()]
        url = f"http://127.0.0.1:{port}"
        async with serving(command, environment_without("LLAMA_"), f"{url}/health"), Client(url) as client:
            await warm_up(client)
            yield client


@dataclass(frozen=True, slots=True)
class Ollama:
    program: Path
    models: Path
    """A folder of its own. It never sees the owner's models, keys or settings."""

    @contextlib.asynccontextmanager
    async def start(self, rig: Rig) -> AsyncIterator[Client]:
        url = f"http://127.0.0.1:{free_port()}"
        with tempfile.TemporaryDirectory(prefix="homeserve-ollama-") as home:
            environment = environment_without("OLLAMA_") | {
                "HOME": home,
                "OLLAMA_HOST": url,
                "OLLAMA_MODELS": str(self.models),
                "OLLAMA_NO_CLOUD": "1",
                "OLLAMA_NUM_PARALLEL": str(rig.slots),
            }
            async with (
                serving([str(self.program), "serve"], environment, url),
                Client(url, forces_length=False) as client,
            ):
                self._import_model(rig, Path(home) / "Modelfile", environment)
                await warm_up(client)
                yield client

    def _import_model(self, rig: Rig, modelfile: Path, environment: Mapping[str, str]) -> None:
        """Its OpenAI route drops top_k and the like from a request, so they go into the model."""
        parameters = {**_SAMPLING, "num_ctx": _CONTEXT_TOKENS, "num_thread": rig.threads, "num_gpu": 0}
        lines = [f'FROM "{rig.model}"', *(f"PARAMETER {key} {value}" for key, value in parameters.items())]
        modelfile.write_text("\n".join(lines))
        command = [str(self.program), "create", _MODEL_NAME, "-f", str(modelfile)]
        created = subprocess.run(command, env=environment, capture_output=True)
        if created.returncode:
            raise HomeserveError(f"Ollama could not import {rig.model}: {_last_lines(created.stderr)}")


Contender = Homeserve | LlamaServer | Ollama


def environment_without(prefix: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(prefix)}


def _last_lines(output: bytes) -> str:
    return "\n".join(output.decode(errors="replace").strip().splitlines()[-3:])


@contextlib.asynccontextmanager
async def serving(
    command: Sequence[str], environment: Mapping[str, str], health_url: str
) -> AsyncIterator[None]:
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            if not await _becomes_healthy(process, health_url):
                log.seek(0)
                raise HomeserveError(f"{command[0]} did not start: {_last_lines(log.read())}")
            yield
        finally:
            kill_process_tree(process)


async def _becomes_healthy(process: subprocess.Popen[bytes], health_url: str) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(LOAD_TIMEOUT_S), httpx.AsyncClient(trust_env=False) as http:
            while process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if (await http.get(health_url)).is_success:
                        return True
                await asyncio.sleep(0.05)
    return False
