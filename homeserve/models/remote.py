"""Fetch a model from the hub: choose its file, read its header, and download or convert it."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

from homeserve.config import paths
from homeserve.models.choice import choose_model, main_files
from homeserve.models.download import claim_folder, digest_so_far, download_files
from homeserve.models.downloaded import DEFAULT_RECORD, find_download
from homeserve.models.errors import MissingFileError, ModelError
from homeserve.models.header import Header, model_name, read_shards, shard_names
from homeserve.models.hub import Hub, HubFile
from homeserve.models.progress import Progress
from homeserve.models.reference import HubReference

MAX_LISTED_FILES = 40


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
    with claim_folder(folder, progress):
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
