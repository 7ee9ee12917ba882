"""The models that setup offers, each rated by how well it fits this box, and the files left to download."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from homeserve.config.settings import Settings
from homeserve.config.units import GIB
from homeserve.hardware import Machine
from homeserve.models.catalog import read_catalog
from homeserve.models.companions import PROJECTOR, choose_drafter, choose_reference, missing_drafter
from homeserve.models.discover import find_models
from homeserve.models.errors import OllamaOnlyError
from homeserve.models.header import DRAFTING
from homeserve.models.locate import STARTER, ModelInfo, inspect_model, local_path, resolve
from homeserve.models.ollama import OllamaModel, find_by_path
from homeserve.models.sharing import identity
from homeserve.setup.uses import can_see
from homeserve.sizing.candidates import move_experts, sketch_shape
from homeserve.sizing.planner import Planner
from homeserve.sizing.search import largest_context
from homeserve.sizing.shape import Shape, read_shape
from homeserve.sizing.survey import survey_box
from homeserve.tuning.capacity import BoxCapacity
from homeserve.tuning.objective import load_objective
from homeserve.values.errors import HomeserveError
from homeserve.values.text import format_tokens

Room = Literal["ample", "tight", "none", "unknown"]
Place = Literal["here", "catalog", "starter"]

_QUICK_FROM_RAM_BYTES = 4 * GIB
"""A CPU or an integrated GPU is slow if it must go through more weights than this."""
_LEAST_USEFUL_TOKENS = 1024
Files = list[tuple[str, int]]
"""A description of each file, and its size in bytes."""


@dataclass(frozen=True, slots=True)
class ModelOffer:
    reference: str
    name: str
    place: Place
    about: str
    file_bytes: int | None = None
    room: Room = "unknown"
    fit: str = ""
    sees: bool = False
    """Whether the model has a projector and the settings let it be used."""
    custom: bool = False
    """Whether Ollama has a plainer model on the same weights."""


def list_offers(settings: Settings, machine: Machine, named: bool) -> list[ModelOffer]:
    """List local and catalog models, offline. `named` adds the owner's `settings.model`. Blocks."""
    settings = settings.changed({"limits.slots": 1, "limits.pool": None, "memory.kv_type": "f16"})
    box = survey_box(settings, machine)
    catalog = list(_from_catalog(settings, box))
    own = {model.reference: f"From {model.source}: {model.path}" for model in find_models()}
    if named:
        own = {settings.model: f"Your present choice: {settings.model}"} | own
    here: dict[str, ModelOffer] = {}
    listed = {identity(offer.reference) for offer in catalog} | {identity(STARTER)}
    for reference, about in own.items():
        if (model := identity(reference)) not in listed:
            here.setdefault(model, _from_box(reference, about, settings, box))
    starter = ModelOffer(
        STARTER, "Starter (SmolLM2 135M)", "starter", "Only proves the set-up: its answers are poor."
    )
    return [*here.values(), *catalog, starter]


def default_offer(offers: list[ModelOffer], settings: Settings, named: bool) -> ModelOffer:
    """Pick the owner's model, else the largest with ample room, preferring vision and then a local file."""
    if named:
        return next(offer for offer in offers if identity(offer.reference) == identity(settings.model))
    suitable = (offer for offer in offers if offer.room == "ample")
    return max(
        suitable,
        key=lambda offer: (offer.sees, offer.place == "here", offer.file_bytes or 0, not offer.custom),
        default=offers[-1],
    )


def _from_catalog(settings: Settings, box: Planner) -> Iterator[ModelOffer]:
    for model in read_catalog():
        place: Place = "here" if local_path(model.reference) else "catalog"
        projector = model.projector if settings.projector != "off" else None
        kept_bytes = settings.memory.headroom_bytes + (projector.file_bytes if projector else 0)
        yield ModelOffer(
            model.reference,
            model.name,
            place,
            model.about,
            model.bytes_with_drafter,
            *_rate_fit(sketch_shape(model), settings.changed({"memory.headroom_bytes": kept_bytes}), box),
            sees=projector is not None,
        )


def _from_box(reference: str, about: str, settings: Settings, box: Planner) -> ModelOffer:
    short = reference.rpartition("/")[2]
    try:
        if local_path(reference) is None:
            return ModelOffer(reference, short, "catalog", about)
        model = inspect_model(reference)
        mark = _rate_fit(read_shape(model.name, model.header), settings, box)
    except OllamaOnlyError as error:
        return ModelOffer(reference, error.name, "here", str(error), None, "none", "only Ollama can load it")
    except HomeserveError as error:
        return ModelOffer(reference, short, "here", str(error), None, "none", "cannot be read")
    custom = isinstance(origin := resolve(reference), OllamaModel) and origin != find_by_path(origin.path)
    sees = can_see(settings.changed({"model": reference}))
    about = "\n".join((about, *model.notes))
    return ModelOffer(reference, model.name, "here", about, model.file_bytes, *mark, sees=sees, custom=custom)


def experts_for_the_card(planner: Planner, settings: Settings) -> dict[str, object]:
    """Return settings that move experts to RAM, if the card cannot hold the model and a useful context."""
    tokens = _wanted_tokens(planner.shape, settings)
    slots = load_objective(settings.profile).start_slots
    return move_experts(
        planner, settings.changed({"limits.slots": slots, "limits.context": tokens, "limits.pool": tokens})
    )


def _wanted_tokens(shape: Shape, settings: Settings) -> int:
    least = load_objective(settings.profile).least_context_tokens
    return min(least, shape.trained_tokens or least)


def _is_slow(planner: Planner) -> bool:
    """Whether the model would run from RAM, with too many weights to read for each token.

    On an integrated GPU only the active experts count. On a CPU all do, since it prefills slowly.
    """
    shape = planner.shape
    experts_bytes = sum(shape.weights.expert_bytes)
    if planner.cards and shape.experts:
        experts_bytes = experts_bytes * shape.experts_used // shape.experts
    reads_ram = all(card.unified for card in planner.cards)
    return reads_ram and sum(shape.weights.layer_bytes) + experts_bytes > _QUICK_FROM_RAM_BYTES


def _rate_fit(shape: Shape, settings: Settings, box: Planner) -> tuple[Room, str]:
    objective, planner = load_objective(settings.profile), replace(box, shape=shape)
    wanted = _wanted_tokens(shape, settings)
    if not planner.plan(settings).checked:
        return "unknown", "no reading of memory"
    if experts_for_the_card(planner, settings):
        return "tight", "fits, experts in RAM"
    for slots in dict.fromkeys((objective.start_slots, 1)):
        tokens = largest_context(planner, settings, slots, wanted) or 0
        if (slots, tokens) == (objective.start_slots, wanted):
            slow = "fits, but slow here" if planner.cards else "fits, but slow on a CPU"
            return ("tight", slow) if _is_slow(planner) else ("ample", "fits")
        if tokens >= min(wanted, _LEAST_USEFUL_TOKENS):
            return "tight", f"tight: {slots} × {format_tokens(tokens)} tokens"
    return "none", "too large"


def missing_files(box: BoxCapacity) -> Files:
    """List the models, projectors and drafters that are yet to be downloaded. Blocks."""
    files: list[tuple[str, ModelInfo]] = []
    for model in box.combined.models:
        files.append(
            (model.name if model.kind == "chat" else f"{model.name}, to search documents", model.info)
        )
        with suppress(HomeserveError):  # the estimate has a note on a projector that cannot be used
            if model.kind == "chat" and (
                found := choose_reference(model.settings, ask_hub=not model.info.path)
            ):
                files.append(("Its projector, to see photos", inspect_model(found, PROJECTOR)))
        listed = missing_drafter(model.settings)
        with suppress(HomeserveError):  # offline, a downloaded model runs without its drafter
            if found := listed.reference if listed else choose_drafter(model.settings):
                files.append(("Its drafter, to write faster", inspect_model(found, DRAFTING)))
    return [(what, info.file_bytes) for what, info in files if info.path is None]
