"""The models to choose from, each marked by how well it fits this box. No network and no dry run is used."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from homeserve.config.settings import Settings
from homeserve.config.units import GIB
from homeserve.hardware import Machine
from homeserve.models.catalog import read_catalog
from homeserve.models.discover import find_models
from homeserve.models.errors import OllamaOnlyError
from homeserve.models.locate import STARTER, inspect_model, local_path
from homeserve.setup.uses import can_see
from homeserve.sizing.candidates import sketch_shape
from homeserve.sizing.search import largest_context
from homeserve.sizing.shape import Shape, read_shape
from homeserve.sizing.survey import survey
from homeserve.tuning.objective import load_objective
from homeserve.values.errors import HomeserveError
from homeserve.values.text import format_tokens

Room = Literal["ample", "tight", "none", "unknown"]
Place = Literal["here", "catalog", "starter"]

_LARGEST_FOR_A_CPU_BYTES = 4 * GIB
_LEAST_USEFUL_TOKENS = 1024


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
    """It has a projector, and photos are wanted."""


def list_offers(settings: Settings, machine: Machine, named: bool) -> list[ModelOffer]:
    """Blocks. `named` says that `settings.model` is the owner's choice, so it is always listed."""
    settings = settings.changed({"limits.slots": 1, "limits.pool": None, "memory.kv_type": "f16"})
    catalog = list(_from_catalog(settings, machine))
    own = {str(model.path): f"From {model.source}: {model.path}" for model in find_models()}
    if named:
        own = {settings.model: f"Your present choice: {settings.model}"} | own
    here: dict[str, ModelOffer] = {}
    listed = {file_of(offer.reference) for offer in catalog} | {file_of(STARTER)}
    for reference, about in own.items():
        if (file := file_of(reference)) not in listed:
            here.setdefault(file, _from_box(reference, about, settings, machine))
    starter = ModelOffer(
        STARTER, "Starter (SmolLM2 135M)", "starter", "Only proves the set-up: its answers are poor."
    )
    return [*here.values(), *catalog, starter]


def default_offer(offers: list[ModelOffer], settings: Settings, named: bool) -> ModelOffer:
    """The present choice; else the largest with ample room, preferring one that sees and one on this box."""
    if named:
        return next(offer for offer in offers if file_of(offer.reference) == file_of(settings.model))
    suitable = (offer for offer in offers if offer.room == "ample")
    return max(
        suitable,
        key=lambda offer: (offer.sees, offer.place == "here", offer.file_bytes or 0),
        default=offers[-1],
    )


def file_of(reference: str) -> str:
    """The same for every name of one file."""
    with suppress(HomeserveError, OSError, RuntimeError):
        if path := local_path(reference):
            return str(path.resolve())
    return reference


def _from_catalog(settings: Settings, machine: Machine) -> Iterator[ModelOffer]:
    for model in read_catalog():
        place: Place = "here" if local_path(model.reference) else "catalog"
        projector = model.projector if settings.projector != "off" else None
        kept_bytes = settings.memory.headroom_bytes + (projector.file_bytes if projector else 0)
        yield ModelOffer(
            model.reference,
            model.name,
            place,
            model.about,
            model.file_bytes,
            *_mark(sketch_shape(model), settings.changed({"memory.headroom_bytes": kept_bytes}), machine),
            sees=projector is not None,
        )


def _from_box(reference: str, about: str, settings: Settings, machine: Machine) -> ModelOffer:
    short = reference.rpartition("/")[2]
    try:
        if local_path(reference) is None:
            return ModelOffer(reference, short, "catalog", about)
        model = inspect_model(reference)
        mark = _mark(read_shape(model.name, model.header), settings, machine)
    except OllamaOnlyError as error:
        return ModelOffer(reference, error.name, "here", str(error), None, "none", "only Ollama can load it")
    except HomeserveError as error:
        return ModelOffer(reference, short, "here", str(error), None, "none", "cannot be read")
    sees = can_see(settings.changed({"model": reference}))
    return ModelOffer(reference, model.name, "here", about, model.file_bytes, *mark, sees=sees)


def _mark(shape: Shape, settings: Settings, machine: Machine) -> tuple[Room, str]:
    objective, planner = load_objective(settings.profile), survey(settings, shape, machine)
    wanted = min(objective.least_context_tokens, shape.trained_tokens or objective.least_context_tokens)
    if not planner.plan(settings).checked:
        return "unknown", "no reading of memory"
    for slots in dict.fromkeys((objective.start_slots, 1)):
        tokens = largest_context(planner, settings, slots, wanted) or 0
        if (slots, tokens) == (objective.start_slots, wanted):
            slow = not planner.cards and sum(shape.weights.layer_bytes) > _LARGEST_FOR_A_CPU_BYTES
            return ("tight", "fits, but slow on a CPU") if slow else ("ample", "fits")
        if tokens >= min(wanted, _LEAST_USEFUL_TOKENS):
            return "tight", f"tight: {slots} × {format_tokens(tokens)} tokens"
    return "none", "too large"
