"""Where a model from the hub lies once it is on this machine. Nothing here uses the network."""

import os
from contextlib import suppress
from pathlib import Path

from homeserve.models import folders
from homeserve.models.choice import DEFAULT_QUANTS, choose_model
from homeserve.models.header import shard_names
from homeserve.models.reference import HubReference, is_safe_file

DEFAULT_RECORD = ".default"
"""A file in a repository's folder that records which GGUF was chosen when the reference named none."""


def repository_folders(reference: HubReference) -> list[Path]:
    """The local folders that may hold a repository's files: ours, then the Hugging Face cache's."""
    cached = folders.hugging_face_cache() / f"models--{reference.repo.replace('/', '--')}"
    commit = reference.revision
    with suppress(OSError, UnicodeError):
        commit = (cached / "refs" / reference.revision).read_text().strip()
    return [*(folder / reference.folder for folder in folders.download_dirs()), cached / "snapshots" / commit]


def whole_files(folder: Path, depth: int = 4) -> list[str]:
    """The relative paths of the GGUFs under `folder` that have all their shards."""
    found = (path for path in folders.files_under(folder, depth) if path.suffix.lower() == ".gguf")
    return [str(path.relative_to(folder)) for path in found if is_whole(path)]


def is_whole(path: Path) -> bool:
    return all(os.access(path.with_name(name), os.R_OK) for name in shard_names(path.name))


def find_download(reference: HubReference) -> Path | None:
    roots = repository_folders(reference)
    named = reference.file or ("" if reference.quant else _recorded_default(roots))
    for root in roots:
        # Accept only the preferred default: the hub may have that, even if another quantization is here.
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
