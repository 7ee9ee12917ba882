"""Fetch a model and add it to the config, for `homeserve pull` and for Ollama's `/api/pull`. This blocks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from homeserve.config import paths
from homeserve.config.documents import Document
from homeserve.config.load import LoadedConfig, load_settings, resolve
from homeserve.config.model_names import canonical, is_valid, suggest_name
from homeserve.config.settings import Settings
from homeserve.config.write import Draft, draft_config, edit_config
from homeserve.kinds.survey import plan_models
from homeserve.models.companions import fetch_with_companions
from homeserve.models.header import SERVABLE, Kind
from homeserve.models.locate import inspect_model, local_path
from homeserve.models.progress import Progress
from homeserve.sizing.candidates import SLOTS_TO_TRY, move_experts
from homeserve.sizing.estimate import Estimate
from homeserve.values.engine import Held
from homeserve.values.errors import HomeserveError


@dataclass(frozen=True, slots=True)
class Pulled:
    name: str
    kind: Kind
    saved: Draft | None = None
    """The edit to the config, or None if the model was in it already."""
    changes: dict[str, object] = field(default_factory=dict)
    """The changes to the settings that make the model fit: fewer slots, or its experts in RAM."""

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """Restore the config if the block fails, since a refused config would stop the next start."""
        try:
            yield
        except HomeserveError as refusal:
            if draft := self.saved:
                try:
                    replace(draft, text=draft.previous_text or "", previous_text=draft.text).save()
                except HomeserveError:  # as when another command has changed the file since
                    raise HomeserveError(f"{refusal} Remove {self.name} from {draft.path}.") from None
            raise


def pull_model(
    loaded: LoadedConfig, reference: str, name: str | None, progress: Progress, held: Held | None
) -> Pulled:
    """Check that a model can be served, then download it and add it. Raises HomeserveError."""
    reference = load_settings(loaded.path, {"model": reference}, missing_ok=True).settings.model
    info, path = inspect_model(reference, SERVABLE, progress), loaded.path or paths.config_path(None)
    plain = reference.removesuffix(":latest")
    name = name or (plain if is_valid(plain) and "/" not in plain else None)  # as apps knew it in Ollama
    for entry, own in loaded.settings.each_model().items():
        same_file = own.model == reference or (info.path and local_path(own.model) == info.path)
        names = [entry or info.name, *own.aliases]
        if same_file and (name is None or canonical(name) in map(canonical, names)):
            fetch_with_companions(own, progress, top_up=True)
            return Pulled(names[0], info.header.kind)
        if same_file and name == plain:  # another name for it, and no reason to load it twice
            fetch_with_companions(own, progress, top_up=True)
            return Pulled(plain, info.header.kind, _add_alias(path, entry, plain))
    name = name or suggest_name(info.name)
    _check_name_is_free(loaded.settings, name, path)
    _check_writable(path)
    draft = draft_config(path, {"model": reference}, model=name)
    changes = _changes_to_fit(
        resolve(Document.parse(draft.text, path), os.environ, loaded.overrides), name, held
    )
    fetch_with_companions(Settings(model=reference), progress, top_up=True)

    def new_entry(current: Settings) -> dict[str, object]:
        _check_name_is_free(current, name, path)  # again, since the download may have taken hours
        return {"model": reference, **changes}

    return Pulled(name, info.header.kind, edit_config(path, new_entry, model=name), changes)


def _add_alias(path: Path, entry: str | None, alias: str) -> Draft:
    return edit_config(
        path, lambda current: {"aliases": [*current.each_model()[entry].aliases, alias]}, model=entry
    )


def _check_name_is_free(settings: Settings, name: str, path: Path) -> None:
    if taken := next((key for key in settings.models if canonical(key) == canonical(name)), None):
        raise HomeserveError(
            f"The name {taken} is taken by {settings.models[taken].model}. Choose another with --as, "
            f"or change that line of {path} and run `homeserve reload`."
        )


def _check_writable(path: Path) -> None:
    folder = next(parent for parent in path.resolve().parents if paths.is_present(parent))
    if not os.access(folder, os.W_OK):
        raise HomeserveError(
            f"The model cannot be added, since {path} may not be changed from here. Run `homeserve pull` on "
            "the box, with sudo if that is the system service's config."
        )


def _changes_to_fit(settings: Settings, name: str, held: Held | None) -> dict[str, object]:
    """Find the settings that make a new model fit. Fewer slots are tried first, then experts in RAM."""
    combined = plan_models(settings, released=held)
    (added,) = (model for model in combined.models if model.entry == name)
    if (planner := added.planner) and planner.loads is False and not (held and planner.cards):
        # The dry run failed, as it can on a full card.
        raise HomeserveError(f"{name} was not added. {planner.notes[-1]}")
    if combined.fits:
        return {}
    if added.planner and not (usual := combined.estimate(added)).fits:
        fewer: list[dict[str, object]] = [{"limits.slots": slots} for slots in SLOTS_TO_TRY[1:]]
        for changes in fewer:
            if Estimate(usual.planner, added.settings.changed(changes)).fits:
                return changes
        for changes in ({}, *fewer):
            if moved := move_experts(usual.planner, added.settings.changed(changes)):
                return changes | moved
    raise HomeserveError(f"{name} was not added. {combined.refusal()}")
