"""The worst case: a stress test that fills the pool with every slot in use, to prove that the limits fit.

That a model loads proves little, since scratch memory grows as the cache fills.
"""

import asyncio
import base64
import io
import mmap
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass

import httpx
from PIL import Image

from homeserve.client import Endpoint
from homeserve.config.settings import ClassSettings, Settings
from homeserve.config.units import MIB
from homeserve.kinds.table import KINDS
from homeserve.loadgen.metrics import Measurement
from homeserve.loadgen.plan import LoadPlan
from homeserve.loadgen.server import Server
from homeserve.loadgen.speed import ServerSpeed
from homeserve.loadgen.workload import WORST_CASE, load_workload
from homeserve.sizing.cache import CELL_PADDING
from homeserve.status import DaemonStatus, ModelStatus, parse_status
from homeserve.tuning.launcher import StartError
from homeserve.tuning.result import CandidateLimits, WorstCase
from homeserve.tuning.rules import StopRules
from homeserve.values.errors import HomeserveError
from homeserve.values.text import format_bytes, format_forecast

_SMALLEST_POOL_TOKENS = 512
_LEAST_TOKENS_PER_SLOT = 128
_ENDLESS_S = 86_400.0
_TIMEOUT_FACTOR, _LEAST_TIMEOUT_S = 3, 300.0
_FULL_SHARE = 0.97
_STEP_DOWN = 0.75
_PIECE_BYTES = 64 * MIB
"""RAM is occupied in pieces of this size, so that the screen and Ctrl-C keep working."""
_PICTURE_SIZES = [(2048 >> halvings, 1536 >> halvings) for halvings in range(5)]
"""Picture sizes to try, from the largest that an encoder is ever given."""


def stress_settings(settings: Settings) -> Settings:
    """Change the settings so that steps are full, which takes most memory, and no reply ends early."""
    bare = {"system": "", "messages": (), "sampling": {"stop": ()}}  # a prompt would overfill the context
    return settings.changed(
        bare
        | {
            "batching": "continuous",
            "scheduling.step_aim_s": None,
            "swapping.least_stay_s": 0,
            "limits.reply_tokens": None,
            "limits.queue_wait_s": _ENDLESS_S,
            "limits.queue_length": max(settings.limits.queue_length, settings.limits.slots),
            "classes.document": ClassSettings(priority=settings.classes["document"].priority),
        }
    )


@dataclass(frozen=True, slots=True)
class WorstCasePlan:
    limits: CandidateLimits
    sequences: int
    speed: ServerSpeed

    @property
    def held_tokens(self) -> int:
        """The tokens to fill: the whole pool, or all that the sequences can hold if that is less."""
        return min(self.limits.pool, self.sequences * self.limits.context)

    @property
    def load(self) -> LoadPlan:
        limits, workload = self.limits, load_workload(WORST_CASE)
        return LoadPlan(workload, self.speed, 1, 1.0, limits.context, limits.step_tokens, self.held_tokens)

    @property
    def expected_s(self) -> float:
        """The forecast duration. All slots count as one long prompt, since attention may span them all."""
        reply_tokens = sum(shape.reply_tokens for shape in self.load.shapes(self.limits.slots))
        return self.speed.request_s(self.held_tokens, reply_tokens)

    @property
    def longest_s(self) -> float:
        """The timeout, after which the worst case is given up as inconclusive."""
        return max(_TIMEOUT_FACTOR * self.expected_s, _LEAST_TIMEOUT_S)

    def judge(self, measured: Measurement, rules: StopRules) -> WorstCase:
        limits = self.limits
        run = WorstCase(limits=limits, outcome="inconclusive", reason="", measurement=measured)
        held = sum((sample.prompt_tokens or 0) + (sample.output_tokens or 0) for sample in measured.samples)
        missed = [sample for sample in measured.samples if not sample.completed]
        if findings := list(rules.memory(measured)):
            run.outcome, run.reason = "failed", findings[0][1]
        elif measured.timed_out:
            run.reason = (
                f"The pool was not yet full after {format_forecast(self.longest_s)}. Is the box busy?"
            )
        elif missed:
            run.outcome = "inconclusive" if missed[0].outcome == "rejected" else "failed"
            run.reason = f"A full request did not complete: {missed[0].error}"
        elif held < self.held_tokens * _FULL_SHARE:
            run.reason = f"The conversations reached only {held:,} of {self.held_tokens:,} tokens."
        elif measured.peak_streams < limits.slots:
            run.reason = f"Only {measured.peak_streams} of {limits.slots} slots were full at the same time."
        else:
            peaks = (("VRAM", measured.peak_vram_bytes), ("RAM", measured.peak_ram_bytes))
            used = " and ".join(f"{format_bytes(peak)} of {name}" for name, peak in peaks if peak)
            run.outcome = "passed"
            run.reason = "Every slot was in use and the pool was full" + (
                f"; the peak was {used}." if used else "."
            )
            run.full_prompt_s = max(sample.ttft_s or 0 for sample in measured.samples) * limits.context / held
        return run


def with_smaller_pool(limits: CandidateLimits) -> CandidateLimits | None:
    """Return the next limits to try after a failure: a smaller pool, and no more context than that."""
    tokens = int(limits.pool * _STEP_DOWN) // CELL_PADDING * CELL_PADDING
    least = max(_SMALLEST_POOL_TOKENS, limits.slots * _LEAST_TOKENS_PER_SLOT)
    return limits.with_pool(tokens) if tokens >= least else None


async def with_full_host_caches(server: Server, play: Callable[[], Awaitable[Measurement]]) -> Measurement:
    """Run `play` while this process occupies as much RAM as the host caches have yet to take.

    Requests would need hours of a slow box to fill them. Raise StartError if that much RAM is not free.
    """
    before = await server.status()
    if not (before and (room_bytes := _host_cache_room_bytes(before))):
        return await play()
    if (free_bytes := before.hardware.ram.free_bytes) is not None and free_bytes < room_bytes:
        raise StartError(
            f"Does not fit: the host cache may take {format_bytes(room_bytes)} more of RAM, and "
            f"{format_bytes(free_bytes)} is free. Lower `memory.host_cache_bytes`."
        )
    with ExitStack() as occupied:
        for start in range(0, room_bytes, _PIECE_BYTES):
            size_bytes = min(_PIECE_BYTES, room_bytes - start)
            occupied.enter_context(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
            await asyncio.sleep(0)
        measured = await play()
    # What the caches took meanwhile was held twice: by them, and here.
    left_bytes = _host_cache_room_bytes(await server.status() or before)
    if measured.least_free_ram_bytes is not None:
        measured.least_free_ram_bytes += room_bytes - left_bytes
    if measured.peak_ram_bytes is not None:
        measured.peak_ram_bytes += left_bytes
    return measured


def _host_cache_room_bytes(status: DaemonStatus) -> int:
    pools = [model.pool for model in status.models if model.pool] or [status.pool]
    return sum(pool.host_limit_bytes - pool.host_bytes for pool in pools)


async def fill_other_models(url: str) -> None:
    """Bring each further model and each picture encoder to its peak use of memory.

    Those that fit beside the default model stay loaded. Raise StartError if one fails or crashes.
    """
    endpoint = Endpoint.remote(url)
    async with endpoint.async_client(timeout_s=None) as http:

        async def models() -> list[ModelStatus]:
            return parse_status(endpoint.json_of(await http.get("/status"))).models

        # The embedders first, so that they are at their peak beside every chat model.
        for model in sorted(await models(), key=lambda model: (model.default, model.kind == "chat")):
            try:
                with endpoint.translating_errors():
                    if model.engine and model.engine.vision:
                        await _send_picture(endpoint, http, model.name)
                    kind = KINDS[model.kind]
                    bodies = [] if model.default else kind.largest_bodies(model)
                    sent = (http.post(kind.route, json={"model": model.name, **body}) for body in bodies)
                    for response in await asyncio.gather(*sent):
                        endpoint.check(response)
            except HomeserveError as error:
                raise StartError(f"{model.name} could not be filled: {error}") from None
        if crashed := [model.name for model in await models() if model.totals.restarts]:
            raise StartError(
                f"The engine of {crashed[0]} died when it was filled, most likely out of memory."
            )


async def _send_picture(endpoint: Endpoint, http: httpx.AsyncClient, model: str) -> None:
    """Send the model the largest picture that fits in its context, if any does."""
    for size in _PICTURE_SIZES:
        Image.new("RGB", size, "teal").save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
        body = {"model": model, "messages": [{"role": "user", "content": parts}], "max_tokens": 1}
        response = await http.post("/v1/chat/completions", json=body)
        if response.status_code != 400 or response.json()["error"]["code"] != "context_length_exceeded":
            endpoint.check(response)
            return
