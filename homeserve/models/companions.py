"""Choose and fetch the files that go with a model: its drafter, and its vision projector (mmproj)."""

import shlex
from contextlib import suppress
from pathlib import Path

from homeserve.config.settings import DraftModel, ModelSettings
from homeserve.models.catalog import CatalogFile, find_by_file
from homeserve.models.errors import ModelError
from homeserve.models.header import DRAFTING, SERVABLE
from homeserve.models.locate import fetch_model, local_path, resolve
from homeserve.models.progress import Progress
from homeserve.models.projector import fetch_with_projector
from homeserve.models.reference import HubReference
from homeserve.values.text import format_bytes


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
