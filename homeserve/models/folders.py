"""The local folders that hold models, and finding a downloaded hub model in them without the network."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

from homeserve.config import paths
from homeserve.models.choice import DEFAULT_QUANTS, choose_model
from homeserve.models.header import shard_names
from homeserve.models.reference import HubReference, is_safe_file

DEFAULT_RECORD = ".default"
"""A file in a repository's folder that records which GGUF was chosen when the reference named none."""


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


def repository_folders(reference: HubReference) -> list[Path]:
    """The local folders that may hold a repository's files: ours, then the Hugging Face cache's."""
    cached = hugging_face_cache() / f"models--{reference.repo.replace('/', '--')}"
    commit = reference.revision
    with suppress(OSError, UnicodeError):
        commit = (cached / "refs" / reference.revision).read_text().strip()
    return [*(folder / reference.folder for folder in download_dirs()), cached / "snapshots" / commit]


def whole_files(folder: Path, depth: int = 4) -> list[str]:
    """The relative paths of the GGUFs under `folder` that have all their shards."""
    found = (path for path in files_under(folder, depth) if path.suffix.lower() == ".gguf")
    return [str(path.relative_to(folder)) for path in found if is_whole(path)]


def is_whole(path: Path) -> bool:
    return all(os.access(path.with_name(name), os.R_OK) for name in shard_names(path.name))


def find_download(reference: HubReference) -> Path | None:
    roots = repository_folders(reference)
    named = reference.file or ("" if reference.quant else _recorded_default(roots))
    for root in roots:
        # With no quantization named, accept only the first default: the hub may have it if we do not.
        file = named or choose_model(whole_files(root), reference.quant or DEFAULT_QUANTS[0])
        if file and is_whole(root / file):
            return root / file
    return None


def _recorded_default(roots: list[Path]) -> str:
    for root in roots:
        with suppress(OSError, UnicodeError):
            if is_safe_file(file := (root / DEFAULT_RECORD).read_text(encoding="utf-8")):
                return file
    return ""
