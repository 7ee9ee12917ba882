"""From what an owner writes (a path, `hf:OWNER/REPO/FILE.gguf` or `starter`) to a model.

The network code is imported only when a model is not on this machine: most starts never need it.
"""

import os
from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from homeserve.config import paths
from homeserve.models import folders
from homeserve.models.discover import ollama_name, suggest_model
from homeserve.models.errors import MissingFileError, ModelError
from homeserve.models.header import (
    CHAT,
    Header,
    Kind,
    check_kind,
    model_name,
    read_header,
    read_shards,
    shard_names,
)
from homeserve.models.progress import Progress, no_progress
from homeserve.models.recipes import RECIPES
from homeserve.models.recipes import STARTER as STARTER
from homeserve.models.reference import HubReference, parse_reference

STARTER_NOTICE = (
    "The starter model (SmolLM2, 135M parameters) only proves that the set-up works: expect poor answers. "
    "Choose a real one with `homeserve setup`, or with --model."
)


@dataclass(frozen=True)
class ModelInfo:
    name: str
    header: Header
    path: Path | None
    """The first shard. None while the model is not on this machine."""

    @property
    def file_bytes(self) -> int:
        return self.header.file_bytes


def inspect_model(ref: str, kinds: Collection[Kind] = CHAT) -> ModelInfo:
    """Read a model's header, wherever it is, without downloading its weights."""
    if path := local_path(ref):
        header = read_local_header(ref, path)
        name = ref if ref in RECIPES else ollama_name(path) or model_name(path.name)
        model = ModelInfo(name, header, path.with_name(next(iter(header.shards))))
    elif reference := parse_reference(ref):
        model = ModelInfo(model_name(reference.name), read_remote_header(reference), None)
    else:
        from homeserve.models.converted import preview

        model = ModelInfo(ref, preview(RECIPES[ref]), None)
    check_kind(path or ref, model.header, kinds)
    return model


def fetch_model(ref: str, progress: Progress = no_progress, kinds: Collection[Kind] = CHAT) -> Path:
    """Return the first shard of a model that is whole and of one of `kinds`, downloading it if need be."""
    if local_path(ref) is None:
        if reference := parse_reference(ref):
            inspect_model(ref, kinds)  # A wrong file is refused before gigabytes are spent on it.
            download_model(reference, progress)
        else:
            from homeserve.models.converted import build

            build(RECIPES[ref], progress)
    path = inspect_model(ref, kinds).path
    if path is None:
        raise ModelError(f"{ref} was deleted as soon as it was downloaded. Try again.")
    return path


def local_path(ref: str) -> Path | None:
    """The file that `ref` names, or None if it has yet to be downloaded. A plain path is not checked."""
    if recipe := RECIPES.get(ref):
        return recipe.path if os.access(recipe.path, os.F_OK) else None
    if reference := parse_reference(ref):
        return find_download(reference)
    return paths.absolute(ref)


def write_hollow(model: ModelInfo, folder: Path) -> Path:
    """A file that llama.cpp can dry-run: the model itself, or sparse files in `folder` with its headers."""
    if model.path:
        return model.path
    for name, shard in model.header.shards.items():
        with (folder / name).open("wb") as file:
            file.write(shard.header)
            file.truncate(shard.file_bytes)
    return folder / next(iter(model.header.shards))


def read_local_header(ref: str, path: Path) -> Header:
    try:
        return read_header(path)
    except MissingFileError as error:
        raise MissingFileError(f"{error} {suggest_model(path)}") from None
    except ModelError as error:
        if ref in RECIPES or parse_reference(ref):
            raise ModelError(f"{error} Deleting the file makes homeserve fetch it again.") from None
        raise


def find_download(reference: HubReference) -> Path | None:
    """A copy with every shard, among our downloads or in the Hugging Face cache."""
    roots = [folder / reference.repo for folder in folders.download_dirs()]
    cached = folders.hugging_face_cache() / f"models--{reference.repo.replace('/', '--')}"
    with suppress(OSError, UnicodeError):
        roots.append(cached / "snapshots" / (cached / "refs" / reference.revision).read_text().strip())
    for root in roots:
        path = root / reference.file
        if all(os.access(path.with_name(name), os.R_OK) for name in shard_names(path.name)):
            return path
    return None


def read_remote_header(reference: HubReference) -> Header:
    from homeserve.models.hub import Hub

    with closing(Hub()) as hub:
        return read_shards(reference.name, lambda name: hub.open(reference.sibling(name)), keep_bytes=True)


def download_model(reference: HubReference, progress: Progress) -> None:
    from homeserve.models.download import claim_folder, download_files
    from homeserve.models.hub import Hub

    folder = (paths.models_dir() / reference.repo / reference.file).parent
    with closing(Hub()) as hub, claim_folder(folder, progress):
        # The first shard comes last, so that nothing takes the model for whole before it is.
        files = [hub.open(reference.sibling(name)) for name in reversed(shard_names(reference.name))]
        download_files(files, folder, f"Downloading {model_name(reference.name)}", progress)
