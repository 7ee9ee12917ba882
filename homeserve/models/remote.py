"""Fetch a model from the hub: choose its file, read its header, and download or convert it."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath

from homeserve.config import paths
from homeserve.models.catalog import Recipe
from homeserve.models.choice import choose_model, main_files
from homeserve.models.download import digest_so_far, download_files, lock_folder, publish
from homeserve.models.errors import MissingFileError, ModelError
from homeserve.models.folders import DEFAULT_RECORD, find_download
from homeserve.models.header import Header, model_name, read_header, read_shards, shard_names
from homeserve.models.hub import Hub, HubFile
from homeserve.models.progress import Progress, no_progress
from homeserve.models.reference import HubReference

MAX_LISTED_FILES = 40
DESCRIPTION_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json")
WEIGHTS_FILE = "model.safetensors"


def choose_file(hub: Hub, reference: HubReference) -> HubReference:
    if reference.file:
        return reference
    files = hub.list_files(reference)
    if file := choose_model(files, reference.quant):
        return reference.with_file(file)
    if not main_files(files):
        name = reference.repo.partition("/")[2]
        raise ModelError(
            f"{reference.repo} holds no GGUF model. Look for a repository that does, often named {name}-GGUF."
        )
    raise MissingFileError(f"{reference} does not name one model. {_offer(reference, files)}")


def read_remote_header(hub: Hub, reference: HubReference) -> Header:
    try:
        return read_shards(reference.name, lambda name: hub.open(reference.sibling(name)), keep_bytes=True)
    except MissingFileError as error:
        files: list[str] = []
        with suppress(ModelError):
            files = hub.list_files(reference)
        raise MissingFileError(f"{error} {_offer(reference, files)}".rstrip()) from None


def download_model(hub: Hub, asked: HubReference, chosen: HubReference, progress: Progress) -> None:
    root = paths.models_dir() / chosen.folder
    folder = root / PurePosixPath(chosen.file).parent
    with lock_folder(folder, progress):
        if not find_download(chosen):
            # The first shard comes last, so that nothing takes the model for whole before it is.
            files = [hub.open(chosen.sibling(name)) for name in reversed(shard_names(chosen.name))]
            for file in files:
                _discard_if_outdated(folder / file.name, file, progress)
            download_files(files, folder, f"Downloading {model_name(chosen.name)}", progress)
        if not (asked.file or asked.quant):
            (root / DEFAULT_RECORD).write_text(chosen.file, encoding="utf-8")


def _discard_if_outdated(shard: Path, file: HubFile, progress: Progress) -> None:
    """Delete a shard that differs from the hub's, or it would load beside shards of a newer upload."""
    if shard.exists() and (
        shard.stat().st_size != file.size_bytes
        or (file.sha256 and file.sha256 != digest_so_far(shard, progress).hexdigest())
    ):
        shard.unlink()


def _offer(reference: HubReference, files: list[str]) -> str:
    models = main_files(files)
    lines = [f"\n  {reference.with_file(file)}" for file in models[:MAX_LISTED_FILES]]
    if len(models) > MAX_LISTED_FILES:
        lines.append(f"\n  and {len(models) - MAX_LISTED_FILES} more")
    return f"The repository has:{''.join(lines)}" if lines else ""


def build_recipe(recipe: Recipe, progress: Progress = no_progress) -> Path:
    """Download a recipe's safetensors and convert them to a GGUF, unless that exists. Return its path."""
    path = recipe.path
    with lock_folder(path.parent, progress) as lock:
        if not path.exists():  # Another process may have built it while this one waited.
            sources, partial = path.parent / "sources", path.with_suffix(".part")
            download_sources(recipe, (*DESCRIPTION_FILES, WEIGHTS_FILE), sources, progress, recipe.file_bytes)
            progress(f"Converting the {recipe.name} model to GGUF", 0, 0)
            _convert(recipe, sources, partial, lock)
            publish(partial, path)
            shutil.rmtree(sources)
    return path


def preview_recipe(recipe: Recipe, progress: Progress | None) -> Header:
    """Return the header that a recipe's model will have, downloading only its 2 MB of metadata."""
    with tempfile.TemporaryDirectory() as temporary, lock_folder(Path(temporary), no_progress) as lock:
        folder = Path(temporary)
        download_sources(recipe, DESCRIPTION_FILES, folder, progress)
        _convert(recipe, folder, folder / recipe.file, lock)
        return read_header(folder / recipe.file, keep_bytes=True)


def download_sources(
    recipe: Recipe, names: Sequence[str], folder: Path, progress: Progress | None = None, extra_bytes: int = 0
) -> None:
    with closing(Hub(progress)) as hub:
        files = [hub.open(HubReference(recipe.repo, name, recipe.revision)) for name in names]
        folder.mkdir(exist_ok=True)
        download_files(
            files, folder, f"Downloading the {recipe.name} model", progress or no_progress, extra_bytes
        )


def _convert(recipe: Recipe, sources: Path, out: Path, lock: int) -> None:
    title = recipe.repo.partition("/")[2].replace("-", " ")
    command = [sys.executable, "-P", "-m", "homeserve.models.convert", str(sources), str(out), title]
    # The child inherits the lock, so that if we are killed, the next attempt waits for it to finish.
    child = subprocess.run(command, capture_output=True, text=True, pass_fds=[lock], check=False)
    if child.returncode:
        out.unlink(missing_ok=True)
        cause = (child.stderr.strip().splitlines() or [f"exit status {child.returncode}"])[-1]
        raise ModelError(
            f"Converting the {recipe.name} model failed: {cause}. Delete {sources} and try again."
        )
