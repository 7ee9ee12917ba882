"""What an embedder or a reranker needs, on the CPU or on one card."""

import tempfile
from dataclasses import replace
from pathlib import Path

from homeserve.config.settings import Settings
from homeserve.llama.dry_run import dry_run_embedder
from homeserve.models.locate import ModelInfo, write_hollow
from homeserve.sizing import allocation
from homeserve.sizing.budget import Budget, MemoryPlan
from homeserve.sizing.planner import Planner
from homeserve.sizing.shape import read_shape
from homeserve.values.engine import HOST, Allocation, Device, EngineParams, Placement

DEFAULT_CONTEXT_TOKENS = 2048
_INPUTS_PER_PASS = 64
_F32_BYTES = 4


def plan_embedder(
    settings: Settings, model: ModelInfo, box: Planner, card: Device | None = None, *, planned: bool = False
) -> MemoryPlan:
    """Blocks for a dry run, made on the CPU if the card is only `planned`. Raises HomeserveError."""
    params = _params(settings, model, box, card)
    shape, reranks = read_shape(model.name, model.header), model.header.kind == "reranking"
    with tempfile.TemporaryDirectory(prefix="homeserve-") as folder:
        measured = replace(params, placement=Placement()) if planned else params
        in_ram, *on_cards = dry_run_embedder(write_hollow(model, Path(folder)), measured, reranks)
    if card and planned:
        in_ram, on_cards = Allocation(HOST, shape.weights.input_bytes, 0, 0), [in_ram]

    def budget(device: Device, held: list[Allocation], runtime_bytes: int) -> Budget:
        return Budget(
            device.name,
            device.label,
            device.total_bytes,
            device.free_bytes,
            weights_bytes=sum(each.weights_bytes for each in held),
            cache_bytes=sum(each.cache_bytes for each in held),
            compute_bytes=sum(each.compute_bytes for each in held),
            runtime_bytes=runtime_bytes,
            headroom_bytes=settings.memory.headroom_bytes,
        )

    outputs_bytes = _F32_BYTES * shape.width * params.step_tokens
    words_bytes = shape.weights.input_bytes if reranks else 0  # see kinds/embedding/embedder/segments.py
    process_bytes = allocation.worker_runtime_bytes(shape, params) + outputs_bytes + words_bytes
    host = budget(box.host, [in_ram], process_bytes)
    if card is None:
        return MemoryPlan(params, (host,))
    own = budget(card, on_cards, allocation.card_runtime_bytes(card, params.step_tokens))
    return MemoryPlan(params, (own, replace(host, shared_bytes=own.total_bytes if card.unified else 0)))


def _params(settings: Settings, model: ModelInfo, box: Planner, card: Device | None) -> EngineParams:
    # Never beyond the trained length: BERT has no row for a later position, and llama.cpp aborts.
    context = min(settings.limits.context or DEFAULT_CONTEXT_TOKENS, model.header.trained_tokens)
    step = max(context, DEFAULT_CONTEXT_TOKENS if card else _INPUTS_PER_PASS)
    return EngineParams(
        slots=_INPUTS_PER_PASS,
        context_tokens=context,
        pool_tokens=step,
        sequences=_INPUTS_PER_PASS,
        step_tokens=step,
        threads=settings.threads or box.cores,
        placement=box.alone_on(card) if card else Placement(),
    )
