"""Fetch a model and add it to the config, for `homeserve pull` and for Ollama's `/api/pull`. This blocks."""

import os
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from homeserve.config import paths
from homeserve.config.documents import Document
from homeserve.config.load import LoadedConfig, load_settings, resolve
from homeserve.config.model_names import canonical, is_valid, suggest_name
from homeserve.config.settings import Settings
from homeserve.config.write import Draft, draft_config, edit_config
from homeserve.kinds.survey import plan_models
from homeserve.models import ollama
from homeserve.models.companions import fetch_with_companions
from homeserve.models.discover import find_models
from homeserve.models.header import SERVABLE, Kind
from homeserve.models.locate import inspect_model
from homeserve.models.progress import Progress
from homeserve.models.sharing import identity
from homeserve.sizing.candidates import SLOTS_TO_TRY, move_experts
from homeserve.sizing.combined import CombinedPlan, SizedModel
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
    """The settings that it was given: its context in Ollama, and whatever makes it fit."""
    notes: tuple[str, ...] = ()

    def undone_on_failure(self) -> AbstractContextManager[None]:
        return self.saved.undone_on_failure() if self.saved else nullcontext()


def pull_model(
    loaded: LoadedConfig,
    reference: str,
    name: str | None,
    progress: Progress,
    held: Held | None,
    *,
    may_be_default: bool = False,
) -> Pulled:
    """Check that a model can be served, then download it and add it. Raises HomeserveError.

    With `may_be_default`, a chat model becomes the default one if the config names none.
    """
    reference = load_settings(loaded.path, {"model": reference}, missing_ok=True).settings.model
    info, path = inspect_model(reference, SERVABLE, progress), loaded.path or paths.config_path(None)
    if info.modelfile.has_adapter:
        raise HomeserveError(
            f"{info.name} was not added. It has an ADAPTER, which homeserve cannot load, so it would answer "
            "like its base model. Merge the two with llama.cpp's llama-export-lora, and pull that file."
        )
    plain = reference.removesuffix(":latest")
    as_known = is_valid(plain) and ("/" not in plain or ollama.full_name(plain) == info.name)
    name = name or (plain if as_known else None)  # as apps knew it in Ollama
    if present := _find_present(loaded, reference, name, as_alias=name == plain):
        entry, own_name, saved = present
        fetch_with_companions(loaded.settings.for_model(entry), progress, top_up=True)
        return Pulled(own_name, info.header.kind, saved, notes=info.notes)
    name = name or suggest_name(info.name)
    unchosen = "model" not in loaded.settings.model_fields_set
    entry = None if may_be_default and unchosen and info.header.kind == "chat" else name
    _check_name_is_free(loaded.settings, name, path)
    _check_writable(path)
    changes, notes = _fit(loaded, path, entry, reference, held)
    fetch_with_companions(Settings(model=reference), progress, top_up=True)

    def new_entry(current: Settings) -> dict[str, object]:
        _check_name_is_free(current, name, path)  # again, since the download may have taken hours
        return {"model": reference, **changes}

    saved = edit_config(path, new_entry, model=entry)
    return Pulled(name, info.header.kind, saved, changes, (*notes, *info.notes))


def ollamas_models() -> list[str]:
    """The names in Ollama's stores: chat models first, and a base model before those made from it."""
    chat_names = {model.name for model in find_models() if not model.problem}
    found = sorted(ollama.all_models(), key=lambda m: (m.name not in chat_names, m.additions, m.name))
    if closed := not found and ollama.unreadable_store():
        raise HomeserveError(
            f"This user may not read Ollama's models in {closed}: join the group that owns it."
        )
    if not found:
        raise HomeserveError("No models of Ollama's were found. Set OLLAMA_MODELS to its `models` folder.")
    return [model.name for model in found]


def _find_present(
    loaded: LoadedConfig, reference: str, name: str | None, *, as_alias: bool
) -> tuple[str | None, str, Draft | None] | None:
    """Find this very model in the config under `name`, or under any if that is None or may be an alias.

    Return its entry, the name to report, and the edit that added the alias.
    """
    settings, wanted = loaded.settings, identity(reference)
    same = {entry: own for entry, own in settings.each_model().items() if identity(own.model) == wanted}
    for entry, own in same.items():
        names = [entry or inspect_model(own.model).name, *own.aliases]
        if name is None or canonical(name) in map(canonical, names):
            return entry, names[0], None
    if not (same and name and as_alias):
        return None
    entry, path = next(iter(same)), loaded.path or paths.config_path(None)
    _check_name_is_free(settings, name, path)
    saved = edit_config(path, lambda now: {"aliases": [*now.for_model(entry).aliases, name]}, model=entry)
    return entry, name, saved


def _check_name_is_free(settings: Settings, name: str, path: Path) -> None:
    holders = {key: own.model for key, own in settings.models.items()}
    holders |= {alias: f"an alias of {owner}" for alias, owner in settings.alias_owners().items()}
    if taken := next((key for key in holders if canonical(key) == canonical(name)), None):
        raise HomeserveError(
            f"The name {taken} is taken by {holders[taken]}. Choose another with --as, "
            f"or change that line of {path} and run `homeserve reload`."
        )


def _check_writable(path: Path) -> None:
    folder = next(parent for parent in path.resolve().parents if paths.is_present(parent))
    if not os.access(folder, os.W_OK):
        raise HomeserveError(
            f"The model cannot be added, since {path} may not be changed from here. Run `homeserve pull` on "
            "the box, with sudo if that is the system service's config."
        )


def _fit(
    loaded: LoadedConfig, path: Path, entry: str | None, reference: str, held: Held | None
) -> tuple[dict[str, object], tuple[str, ...]]:
    """Choose a new entry's settings, with its context in Ollama if that fits. Also return notes on it."""

    def planned(changes: dict[str, object]) -> tuple[CombinedPlan, SizedModel]:
        draft = draft_config(path, {"model": reference, **changes}, model=entry)
        settings = resolve(Document.parse(draft.text, path), os.environ, loaded.overrides)
        combined = plan_models(settings, released=held)
        return combined, next((m for m in combined.models if entry in m.presets), combined.default)

    combined, added = planned({})
    name = entry or added.name
    if (tokens := added.short_of_num_ctx(name)) and (entry or not loaded.settings.limits.context):
        longer: dict[str, object] = {"limits.context": tokens}
        with suppress(HomeserveError):
            return longer | _changes_to_fit(*planned(longer), name, held), ()
    notes = tuple(filter(None, [added.num_ctx_note(name)]))
    if added.entry != entry:  # it takes no memory of its own
        return {}, (f"It shares its worker and its weights with {added.name}.", *notes)
    return _changes_to_fit(combined, added, name, held), notes


def _changes_to_fit(
    combined: CombinedPlan, added: SizedModel, name: str, held: Held | None
) -> dict[str, object]:
    """Find the settings that make a new model fit. Fewer slots are tried first, then experts in RAM."""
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
