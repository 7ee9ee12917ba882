"""Take a model out of the config, for `homeserve remove`."""

from contextlib import suppress
from pathlib import Path

from homeserve.config import paths
from homeserve.config.load import LoadedConfig
from homeserve.config.model_names import canonical
from homeserve.config.settings import Settings
from homeserve.config.write import Draft, remove_entry
from homeserve.models.locate import inspect_model, local_path
from homeserve.models.sharing import group_by_worker
from homeserve.values.errors import HomeserveError


def remove_model(loaded: LoadedConfig, name: str) -> tuple[str, Draft]:
    """Take a model out of the config, even if its file is gone. Return its entry's name, and the edit."""
    settings, path = loaded.settings, loaded.path or paths.config_path(None)
    entry = next((key for key in settings.models if canonical(key) == canonical(name)), None)
    if entry is None:
        raise HomeserveError(_why_not_removed(settings, name, path))
    # A name that shared its worker keeps the engine settings that it has run with.
    heirs = group_by_worker(settings).get(entry, [])[:1]
    return entry, remove_entry(path, entry, dict.fromkeys(heirs, settings.engine_values_set_in(entry)))


def _why_not_removed(settings: Settings, name: str, path: Path) -> str:
    if canonical(name) in map(canonical, (settings.model, _default_name(settings))):
        return (
            f"{name} is the default model, and there must be one. Choose another with `homeserve setup`, or "
            f"change `model` in {path}."
        )
    for alias, owner in settings.alias_owners().items():
        if canonical(alias) == canonical(name):
            return (
                f"{name} is not a model, but an alias of {owner}. To drop only that name, delete it from "
                f"`aliases` in {path}, and run `homeserve reload`."
            )
    others = f"These can be removed: {', '.join(settings.models)}." if settings.models else ""
    return f"No model in {path} is named {name[:100]!r}. {others or 'It has only the default one.'}"


def _default_name(settings: Settings) -> str:
    """The name that apps ask for the default model by, or its reference while it cannot be read here."""
    with suppress(HomeserveError):
        if local_path(settings.model):
            return inspect_model(settings.model).name
    return settings.model
