"""Resolve a model's path, name or hub reference, then read its header or download it.

The network code is imported only when a model is not on this machine: most starts never need it.
"""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from homeserve.config import paths
from homeserve.models import ollama
from homeserve.models.catalog import RECIPES, Recipe, find_in_catalog
from homeserve.models.catalog import STARTER as STARTER
from homeserve.models.discover import explain_ollama_only, suggest_model
from homeserve.models.errors import MissingFileError, ModelError, OllamaOnlyError
from homeserve.models.folders import find_download
from homeserve.models.header import CHAT, Header, Kind, check_kind, model_name, read_header
from homeserve.models.modelfile import Modelfile
from homeserve.models.ollama import OllamaModel
from homeserve.models.progress import Progress, no_progress
from homeserve.models.reference import MAIN, HubReference, parse_reference

Origin = Path | OllamaModel | Recipe | HubReference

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
    modelfile: Modelfile = field(default_factory=Modelfile)

    @property
    def notes(self) -> tuple[str, ...]:
        """Notes about the model to show to the user."""
        return self.modelfile.notes(self.name)

    @property
    def file_bytes(self) -> int:
        return self.header.file_bytes


def resolve(ref: str) -> Origin:
    """Find what `ref` names: a local file, an Ollama model, a catalog model or the hub's, in that order."""
    ref = ref.strip()
    if ref == STARTER:
        return RECIPES[STARTER]
    if paths.is_model_path(ref):
        path = paths.absolute(ref)
        return ollama.find_by_path(path) or path
    if in_ollama := ollama.find_by_name(ref):
        return in_ollama
    listed = find_in_catalog(ollama.full_name(ref))
    text = listed.reference if listed else ref
    origin = RECIPES.get(text) or parse_reference(text) or paths.absolute(text)
    if isinstance(origin, HubReference) and not origin.file and origin.revision == MAIN:
        # What Ollama pulled from the hub need not be fetched again.
        pulled = f"hf.co/{origin.repo}:{origin.quant or 'latest'}"
        return origin if find_download(origin) else ollama.find_by_name(pulled) or origin
    return origin


def local_path(ref: str) -> Path | None:
    """The file that `ref` names, or None if it has yet to be downloaded. A plain path is not checked."""
    return _path_of(resolve(ref))


def inspect_model(ref: str, kinds: Collection[Kind] = CHAT, progress: Progress | None = None) -> ModelInfo:
    """Read a model's header, wherever it is, without downloading its weights.

    The hub's rate limit is waited out only if there is a `progress` to show that on.
    """
    origin = resolve(ref)
    if path := _path_of(origin):
        return _checked(_inspect_local(ref, origin, path), path, kinds)
    if isinstance(origin, Recipe):
        from homeserve.models.remote import preview_recipe

        return _checked(ModelInfo(origin.name, preview_recipe(origin, progress), None), ref, kinds)
    assert isinstance(origin, HubReference)
    from homeserve.models import remote
    from homeserve.models.hub import Hub

    with closing(Hub(progress)) as hub:
        chosen = remote.choose_file(hub, origin)
        header = remote.read_remote_header(hub, chosen)
    return _checked(ModelInfo(model_name(chosen.name), header, None), chosen, kinds)


def fetch_model(ref: str, progress: Progress = no_progress, kinds: Collection[Kind] = CHAT) -> Path:
    """Return the first shard of a model that is whole and of one of `kinds`, downloading it if need be."""
    origin = resolve(ref)
    if isinstance(origin, Recipe) and not _path_of(origin):
        from homeserve.models.remote import build_recipe

        build_recipe(origin, progress)
    elif isinstance(origin, HubReference) and not _path_of(origin):
        from homeserve.models import remote
        from homeserve.models.hub import Hub

        with closing(Hub(progress)) as hub:
            chosen = remote.choose_file(hub, origin)
            # A wrong file is refused before gigabytes are spent on it.
            _checked(ModelInfo(chosen.name, remote.read_remote_header(hub, chosen), None), chosen, kinds)
            remote.download_model(hub, origin, chosen, progress)
    path = inspect_model(ref, kinds).path
    if path is None:
        raise ModelError(f"{ref} was deleted as soon as it was downloaded. Try again.")
    return path


@contextmanager
def dry_run_file(model: ModelInfo) -> Iterator[Path]:
    """Give the model's file for a dry run, or if it is not downloaded a sparse one with only its header."""
    if model.path:
        yield model.path
        return
    with tempfile.TemporaryDirectory(prefix="homeserve-") as folder:
        for name, shard in model.header.shards.items():
            with Path(folder, name).open("wb") as file:
                file.write(shard.header)
                file.truncate(shard.file_bytes)
        yield Path(folder, next(iter(model.header.shards)))


def _path_of(origin: Origin) -> Path | None:
    match origin:
        case HubReference():
            return find_download(origin)
        case Recipe():
            return origin.path if os.access(origin.path, os.F_OK) else None
        case OllamaModel():
            return origin.path
    return origin


def _inspect_local(ref: str, origin: Origin, path: Path) -> ModelInfo:
    try:
        header = read_header(path)
    except MissingFileError as error:
        is_name = isinstance(origin, Path) and not paths.is_model_path(ref)
        missing = f"No file, and no model in Ollama or the catalog, is named {ref}." if is_name else error
        raise MissingFileError(f"{missing} {suggest_model(path)}") from None
    except ModelError as error:
        if isinstance(origin, Recipe | HubReference):
            raise ModelError(f"{error} Deleting the file makes homeserve fetch it again.") from None
        raise
    name = origin.name if isinstance(origin, Recipe | OllamaModel) else model_name(path.name)
    modelfile = Modelfile.of(origin) if isinstance(origin, OllamaModel) else Modelfile()
    return ModelInfo(name, header, path.with_name(next(iter(header.shards))), modelfile)


def _checked(model: ModelInfo, source: object, kinds: Collection[Kind]) -> ModelInfo:
    check_kind(source, model.header, kinds)
    if problem := explain_ollama_only(model.name, model.header):
        raise OllamaOnlyError(problem, model.name)
    return model
