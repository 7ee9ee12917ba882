"""The local folders that hold models, and finding a downloaded hub model in them without the network."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

from homeserve.config import paths


def download_dirs() -> list[Path]:
    """The folders of downloaded hub files, laid out as OWNER/REPO/FILE. New ones go in the first."""
    return list(dict.fromkeys([paths.models_dir(), paths.user_models_dir(), paths.system_models_dir()]))


def hugging_face_home() -> Path:
    return paths.from_variable("HF_HOME") or platformdirs.user_cache_path("huggingface")


def hugging_face_cache() -> Path:
    named = paths.from_variable("HF_HUB_CACHE") or paths.from_variable("HUGGINGFACE_HUB_CACHE")
    return named or hugging_face_home() / "hub"


def files_under(folder: Path, depth: int) -> Iterator[Path]:
    """Yield the files up to `depth` levels down. Follows symlinks, as models often live on another disk."""
    with suppress(OSError, ValueError):
        for path in sorted(folder.iterdir()):
            if not os.path.isdir(path):  # noqa: PTH112 (Path raises where it may not look)
                yield path
            elif depth > 1 and not path.name.startswith("."):
                yield from files_under(path, depth - 1)
