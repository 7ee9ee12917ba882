"""Choose and fetch the files that go with a model: its drafter, and its vision projector (mmproj)."""

import shlex
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path

from homeserve.config.settings import DraftModel, ModelSettings
from homeserve.models import ollama
from homeserve.models.catalog import CatalogFile, Recipe, find_by_file
from homeserve.models.choice import choose_projector, is_quant
from homeserve.models.errors import ModelError
from homeserve.models.folders import find_download, repository_folders, whole_files
from homeserve.models.header import CHAT, DRAFTING, SERVABLE, Kind
from homeserve.models.locate import ModelInfo, fetch_model, inspect_model, local_path, resolve
from homeserve.models.progress import Progress
from homeserve.models.reference import HubReference
from homeserve.values.text import format_bytes

PROJECTOR: tuple[Kind, ...] = ("projector",)


def choose_drafter(settings: ModelSettings) -> str | None:
    """Return a reference to the draft model: the one that the settings name, or else the catalog's.

    The catalog's is used only if it is on this machine, or the model has yet to be downloaded as well. So a
    model that is already here never needs the network to start.
    """
    if isinstance(settings.speculation, DraftModel):
        return settings.speculation.draft_model
    listed = _listed_drafter(settings)
    if listed and (local_path(listed.reference) or not local_path(settings.model)):
        return listed.reference
    return None


def missing_drafter(settings: ModelSettings) -> CatalogFile | None:
    """The catalog's drafter for this model, if it is wanted and is not on this box."""
    listed = _listed_drafter(settings)
    return listed if listed and not local_path(listed.reference) else None


def missing_drafter_note(name: str, settings: ModelSettings) -> str | None:
    if not (missing := missing_drafter(settings)):
        return None
    return (
        f"{name} can write faster with its drafter ({format_bytes(missing.file_bytes)}), which has not been "
        f"downloaded. `homeserve pull {shlex.quote(settings.model)}` fetches it."
    )


def fetch_with_companions(settings: ModelSettings, progress: Progress, *, top_up: bool = False) -> None:
    """Download a model, its drafter and its projector. `top_up` adds a drafter to a model already here."""
    if isinstance(settings.speculation, DraftModel):
        fetch_model(settings.speculation.draft_model, progress, DRAFTING)
    elif (missing := missing_drafter(settings)) and (top_up or not local_path(settings.model)):
        with suppress(ModelError):  # the model works without it, and `missing_drafter_note` tells the owner
            fetch_model(missing.reference, progress, DRAFTING)
    fetch_with_projector(settings, progress, SERVABLE)


def _listed_drafter(settings: ModelSettings) -> CatalogFile | None:
    if settings.speculation != "auto":
        return None
    origin = resolve(settings.model)
    listed = find_by_file(origin) if isinstance(origin, Path | HubReference) else None
    return listed.drafter if listed else None


def choose_reference(settings: ModelSettings, *, ask_hub: bool) -> str | None:
    if settings.projector == "auto":
        return find_projector(settings.model, ask_hub)
    return None if settings.projector == "off" else settings.projector


def inspect_projector(reference: str, model: ModelInfo) -> ModelInfo:
    """Read a projector's header. Raises ModelError unless it is for vision and fits this model."""
    info = inspect_model(reference, PROJECTOR)
    width, wanted = (
        info.header.metadata.get("clip.vision.projection_dim"),
        model.header.get("embedding_length"),
    )
    if not info.header.metadata.get("clip.has_vision_encoder"):
        raise ModelError(f"{reference} is not for pictures. Choose the model's own mmproj file.")
    if width and width != wanted:
        raise ModelError(
            f"{reference} is for a model {width:,} wide, and {model.name} is {wanted:,}. Choose the mmproj "
            "file that was published with the model."
        )
    return info


def fetch_with_projector(settings: ModelSettings, progress: Progress, kinds: Collection[Kind] = CHAT) -> None:
    """Download the projector, then the model. Once a model is here, no projector is looked for online."""
    try:
        if reference := choose_reference(settings, ask_hub=not local_path(settings.model)):
            fetch_model(reference, progress, PROJECTOR)
    except ModelError:
        if settings.projector != "auto":  # with `auto`, the estimate reports it in a note instead
            raise
    fetch_model(settings.model, progress, kinds)


def find_projector(ref: str, ask_hub: bool = True) -> str | None:
    """Return a reference to the model's projector, or None if none is found.

    The hub is asked only with `ask_hub`, and if neither this machine nor the catalog has the answer.
    """
    found: Path | HubReference | str | None
    match resolve(ref):
        case Recipe():
            found = None
        case ollama.OllamaModel(layers=layers):
            found = layers.get("projector")
        case HubReference() as reference:
            found = _in_repository(reference, ask_hub)
        case Path() as path:
            found = _beside(path)
    return str(found) if found else None


def _beside(model: Path) -> Path | None:
    folders = [model.parent]
    if is_quant(model.parent.name):  # A split model often has a folder to itself, below the projector.
        folders.append(model.parent.parent)
    for folder in folders:
        if file := choose_projector(model.name, whole_files(folder, depth=1), in_repository=False):
            return folder / file
    return None


def _in_repository(reference: HubReference, ask_hub: bool) -> HubReference | str | None:
    here = find_download(reference)
    name = here.name if here else reference.name or reference.repo.replace("/", "-")
    for folder in repository_folders(reference):
        if file := choose_projector(name, whole_files(folder), in_repository=True):
            return reference.with_file(file)
    if listed := find_by_file(reference):
        return listed.projector.reference if listed.projector else None
    if not ask_hub:
        return None
    from homeserve.models.hub import Hub

    with closing(Hub()) as hub:
        file = choose_projector(name, hub.list_files(reference), in_repository=True)
    return reference.with_file(file) if file else None
