"""The files that a set-up has yet to fetch, so that the owner is asked first."""

from contextlib import suppress

from homeserve.models.companions import choose_drafter, missing_drafter
from homeserve.models.header import DRAFTING
from homeserve.models.locate import ModelInfo, inspect_model
from homeserve.models.projector import PROJECTOR, choose_reference
from homeserve.tuning.capacity import BoxCapacity
from homeserve.values.errors import HomeserveError

Files = list[tuple[str, int]]
"""A description of each file, and its size in bytes."""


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
