"""From settings to a model on the disk and limits that fit. Nothing here starts a worker."""

import logging
from dataclasses import dataclass

from homeserve.config.settings import DraftModel, Settings
from homeserve.engine.model_file import ModelFile
from homeserve.hardware.build import require_engine
from homeserve.models.locate import STARTER, STARTER_NOTICE, ModelInfo, fetch_model, inspect_model
from homeserve.models.progress import Progress, terminal_progress, to_each
from homeserve.sizing.estimate import Estimate, estimate

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Preflight:
    model: ModelInfo
    file: ModelFile
    estimate: Estimate


def preflight(settings: Settings, on_progress: Progress) -> Preflight:
    """Limits that cannot fit are refused from the header alone, before any download."""
    require_engine()
    with terminal_progress() as show:
        model = inspect_model(settings.model, progress=to_each(show, on_progress))
        if isinstance(settings.speculation, DraftModel):  # it is small, and the geometry holds its path
            fetch_model(settings.speculation.draft_model, to_each(show, on_progress))
    sized = estimate(settings, model, quick=True)
    if not sized.fits:
        raise sized.refusal()
    for note in (*model.notes, *sized.notes):
        log.info("%s", note)
    if settings.model == STARTER:
        log.info("%s", STARTER_NOTICE)
    if model.path:
        return Preflight(model, ModelFile.read(model.path), sized)
    with terminal_progress() as show:
        path = fetch_model(settings.model, to_each(show, on_progress))
    return Preflight(inspect_model(settings.model), ModelFile.read(path), sized)
