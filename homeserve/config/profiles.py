"""The four objectives that a config can name with `profile:`."""

from pathlib import Path

from homeserve.config.documents import read_document
from homeserve.config.packaged import packaged_dir
from homeserve.config.settings import PROFILE_NAMES, Section, Version
from homeserve.values.errors import UsageError


class Profile(Section):
    """One of the four presets that a config can name with `profile:`."""

    version: Version
    summary: str
    """One sentence that describes it, shown when choosing a profile."""
    settings: dict[str, object]
    """Defaults, shaped like a config. The config file overrides them."""
    objective: dict[str, object]
    """The goal that `homeserve replay` tunes the limits for. The replay validates it."""


def profile_path(name: str) -> Path:
    if name not in PROFILE_NAMES:
        raise UsageError(f"There is no profile {name!r}. Choose from {', '.join(PROFILE_NAMES)}.")
    return packaged_dir("profiles") / f"{name}.yaml"


def load_profile(name: str) -> Profile:
    return read_document(profile_path(name), Profile)
