"""Decide which names of the config mean the same model, and which can share one loaded copy of it."""

import os
from contextlib import suppress

from homeserve.config.settings import Settings
from homeserve.models.companions import choose_reference
from homeserve.models.locate import local_path, resolve
from homeserve.models.ollama import OllamaModel
from homeserve.values.errors import HomeserveError


def file_of(reference: str) -> str:
    """The real path of a reference's file, or its place on the hub while it has not been downloaded."""
    with suppress(HomeserveError):
        path = local_path(reference)
        return os.path.realpath(path) if path else str(resolve(reference))
    return reference


def identity(reference: str) -> str:
    """Text that is equal for two references to one model. Ollama's models differ even on the same weights."""
    with suppress(HomeserveError):
        if isinstance(origin := resolve(reference), OllamaModel):
            return f"ollama {origin.name}"
    return file_of(reference)


def files_of(settings: Settings) -> tuple[str, str]:
    """The files of a model's weights and of its projector. No network is used."""
    projector = None
    with suppress(HomeserveError):
        projector = choose_reference(settings, ask_hub=False)
    return file_of(settings.model), file_of(projector) if projector else ""


def group_by_worker(settings: Settings) -> dict[str | None, list[str]]:
    """Map each entry that gets a worker to the later entries that share it. None is the default model.

    An entry shares the first model on its file that has every engine setting that the entry asks for.
    """
    each = settings.each_model()
    groups: dict[str | None, list[str]] = {None: []}
    weights = {entry: file_of(own.model) for entry, own in each.items()} if settings.models else {}

    def can_share(entry: str, first: str | None) -> bool:
        return (
            weights[entry] == weights[first]
            and settings.asked_of_engine(entry).items() <= each[first].engine_values().items()
            and (each[first].projector != "auto" or files_of(each[entry]) == files_of(each[first]))
        )

    for entry in settings.models:
        if shareable := [first for first in groups if can_share(entry, first)]:
            groups[shareable[0]].append(entry)
        else:
            groups[entry] = []
    return groups
