"""Say how models that are not served yet would fit, alone or beside the others. No network is used."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from homeserve.config.settings import Settings
from homeserve.config.units import MIB
from homeserve.models.catalog import CatalogChatModel, CatalogModel, read_catalog, read_search_catalog
from homeserve.models.discover import FoundModel, find_models
from homeserve.models.header import SERVABLE, Kind, read_header
from homeserve.models.sharing import file_of
from homeserve.sizing.combined import CombinedPlan, SizedModel, Stay
from homeserve.sizing.planner import Planner
from homeserve.sizing.remedies import advise
from homeserve.sizing.search import largest_context
from homeserve.sizing.shape import Shape, read_shape, typed_shape
from homeserve.values.engine import HOST
from homeserve.values.errors import HomeserveError

_UNCOUNTED_BYTES = 512 * MIB
"""An allowance for the compute buffers, which cannot be sized without the model's header."""
_USEFUL_TOKENS, _AMPLE_TOKENS = 2048, 32_768
SLOTS_TO_TRY = (4, 2, 1)
"""A model that is added gets the first of these that fits."""


@dataclass(frozen=True, slots=True)
class Candidate:
    """A model on this box or in the catalog that `pull` could add."""

    name: str
    kind: Kind
    reference: str
    source: str
    file_bytes: int
    stay: Stay | None
    """How it would fit beside the served models. None if it is unusable or a reading is missing."""
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class Room:
    """How a chat model fits by itself. Field names are public, in `estimate --list --json`."""

    verdict: Literal["fits", "experts_in_ram", "partly_in_ram", "too_large", "unknown"]
    context_tokens: int | None = None
    """The longest context that fits, up to `--context` or else 32k."""

    def __str__(self) -> str:
        context = f"a context of {self.context_tokens or 0:,} tokens"
        return {
            "fits": f"fits, with {context}",
            "experts_in_ram": f"fits with experts in RAM, and {context}",
            "partly_in_ram": "only with part of it in RAM, which is slow",
            "too_large": "too large",
            "unknown": "unknown: there is no reading of free memory",
        }[self.verdict]


def sketch_shape(model: CatalogChatModel) -> Shape:
    """A rough shape from the catalog's few numbers. The drafter counts as part of the weights."""
    cache, experts = model.cache, model.experts
    size_bytes = model.bytes_with_drafter + cache.fixed_bytes + _UNCOUNTED_BYTES
    if not experts:
        return typed_shape(cache.layers, cache.kv_heads, cache.head_size, size_bytes)
    shape = typed_shape(cache.layers, cache.kv_heads, cache.head_size, size_bytes - experts.size_bytes)
    weights = replace(shape.weights, expert_bytes=(experts.size_bytes // cache.layers,) * cache.layers)
    return replace(shape, weights=weights, experts=experts.count, experts_used=experts.used)


def found_shape(found: FoundModel) -> Shape | None:
    with suppress(HomeserveError):
        return None if found.problem else read_shape(found.name, read_header(found.path))
    return None


def catalog_name(model: CatalogModel) -> str:
    """A catalog model's name as Ollama spells it, which needs no quotes in a shell."""
    return ":".join(model.name.lower().rsplit(" ", 1)).replace(" ", "")


def move_experts(planner: Planner, settings: Settings) -> dict[str, object]:
    """Return the settings that fit a mixture of experts on a card that is too small, or none.

    All the experts go to RAM if it has room, which leaves the card's memory for drafts and the expert cache.
    Otherwise the middle one of the layer counts that fit is chosen, which leaves some room in both memories.
    """

    def fits(layers: int | str) -> bool:
        return planner.plan(settings.changed({"gpu.experts_in_ram": layers})).fits

    if not (planner.cards and planner.shape.experts) or settings.gpu.experts_in_ram or fits(0):
        return {}
    fitting = ["all"] if fits("all") else list(filter(fits, range(1, planner.shape.layers)))
    return {"gpu.experts_in_ram": fitting[len(fitting) // 2]} if fitting else {}


def room_for(shape: Shape, settings: Settings, box: Planner, context_tokens: int | None = None) -> Room:
    """Say how it fits as the only model, with the slots and cache type of `settings`. No dry run is made.

    Without `context_tokens`, any useful context will do.
    """
    kv_type = settings.memory.kv_type if shape.cache.supports(settings.memory.kv_type) else "f16"
    wanted, most = context_tokens or _USEFUL_TOKENS, context_tokens or _AMPLE_TOKENS
    least = min(wanted, shape.trained_tokens or wanted)
    plain = {"speculation": "off", "gpu.layers": "all", "gpu.experts_in_ram": 0, "memory.kv_type": kv_type}
    own = settings.for_model(None).changed({**plain, "limits.context": least, "limits.pool": least})
    planner = replace(box, shape=shape)
    if not planner.plan(own).checked:
        return Room("unknown")
    if (moved := move_experts(planner, own)) or planner.plan(own).fits:
        tokens = largest_context(planner, own.changed(moved), own.limits.slots, most, alone=True)
        return Room("experts_in_ram" if moved else "fits", tokens)
    spills = any(key.startswith("gpu.") for advice in advise(planner, own) for key in advice.changes)
    return Room("partly_in_ram" if spills else "too_large")


def find_candidates(combined: CombinedPlan) -> Iterator[Candidate]:
    """List the models on this box, then the catalog's, leaving out those that are served."""
    combined = CombinedPlan(tuple(map(_without_auto_expert_cache, combined.models)))
    served = {info.name for model in combined.models for info in model.presets.values()}
    loaded = {file_of(model.settings.model): model for model in reversed(combined.models)}
    seen = set(loaded)
    for found in find_models(SERVABLE):
        seen.add(file := file_of(found.reference))
        if file in loaded and (found.name in served or found.source != "Ollama"):
            continue
        stay = combined.stay(loaded[file]) if file in loaded else None
        with suppress(HomeserveError):
            if not (stay or found.problem):
                shape = read_shape(found.name, read_header(found.path)) if found.kind == "chat" else None
                stay = _stay(combined, shape, found.file_bytes)
        yield Candidate(
            found.name, found.kind, found.reference, found.source, found.file_bytes, stay, found.problem
        )
    listed: list[tuple[CatalogModel, Kind, Shape | None, int]]
    listed = [(model, "chat", sketch_shape(model), model.bytes_with_drafter) for model in read_catalog()]
    listed += [(model, model.kind, None, model.file_bytes) for model in read_search_catalog()]
    for model, kind, shape, size_bytes in listed:
        if file_of(model.reference) not in seen:
            name = catalog_name(model)
            yield Candidate(name, kind, name, "catalog", size_bytes, _stay(combined, shape, size_bytes))


def _without_auto_expert_cache(model: SizedModel) -> SizedModel:
    """Leave out an automatic expert cache, since that shrinks to make room for an added model."""
    if model.settings.gpu.expert_cache_bytes is not None:
        return model
    budgets = tuple(replace(budget, expert_cache_bytes=0) for budget in model.plan.budgets)
    return replace(model, plan=replace(model.plan, budgets=budgets))


def _stay(combined: CombinedPlan, shape: Shape | None, file_bytes: int) -> Stay | None:
    """Say how a model would fit beside the served ones. One without a shape is an embedder, sized for RAM."""
    default = combined.default
    if shape is None:
        if (left_bytes := combined.slack().get(HOST)) is None:
            return None
        return "resident" if left_bytes > file_bytes + _UNCOUNTED_BYTES else "too_large"
    assert default.planner
    local = tuple(card for card in default.planner.cards if not card.lender)
    planner = Planner(shape, default.planner.host, local, default.planner.card_names)
    entry = default.settings.changed({"models.new.model": shape.name}).for_model("new")
    for slots in SLOTS_TO_TRY:
        own = entry.changed({"limits.slots": slots, "memory": {"spare_sequences": 0, "host_cache_bytes": 0}})
        own = own.changed(move_experts(planner, own))
        if not (plan := planner.plan(own)).checked:
            return None
        added = replace(default, entry="new", settings=own, plan=plan, devices=(*local, planner.host))
        if (stay := CombinedPlan((*combined.models, added)).stay(added)) != "too_large":
            return stay
    return "too_large"
