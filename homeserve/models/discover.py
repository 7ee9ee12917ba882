"""Find the models that other programs have already put on this machine."""

import difflib
import json
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from homeserve.config import paths
from homeserve.models import folders
from homeserve.models.errors import ModelError
from homeserve.models.header import CHAT, Kind, check_kind, model_name, read_header, shard_names

OLLAMA_SYSTEM_STORES = (
    Path("/usr/share/ollama/.ollama/models"),
    Path("/var/lib/ollama/.ollama/models"),
    Path("/var/lib/ollama/models"),
    Path("/var/lib/ollama"),
    Path("/var/snap/ollama/common/models"),
)
OLLAMA_MODEL_LAYER = "application/vnd.ollama.image.model"
MAX_DEPTH = 6


@dataclass(frozen=True)
class PossibleModel:
    name: str
    path: Path
    source: str
    """Whose folder it is in, as people call it: `Ollama`, `LM Studio`."""


@dataclass(frozen=True)
class FoundModel(PossibleModel):
    file_bytes: int
    architecture: str
    tensor_type: str
    trained_tokens: int
    kind: Kind


def find_models(kinds: Collection[Kind] = CHAT) -> list[FoundModel]:
    """Every whole model of `kinds` in the usual places, once each, by name. The unreadable are left out."""
    found: dict[Path, FoundModel] = {}
    for candidate in candidates():
        with suppress(ModelError, OSError, RuntimeError):  # resolve() raises the last on a loop of links
            if (real_path := candidate.path.resolve()) not in found:
                header = read_header(candidate.path)
                check_kind(candidate.path, header, kinds)
                found[real_path] = FoundModel(
                    candidate.name,
                    candidate.path,
                    candidate.source,
                    header.file_bytes,
                    header.architecture,
                    header.main_tensor_type,
                    header.trained_tokens,
                    header.kind,
                )
    return sorted(found.values(), key=lambda model: model.name.lower())


def suggest_model(missing: Path) -> str:
    """What to tell someone whose model is not there; they may have typed a name that Ollama uses."""
    beside = gguf_files("", missing.parent, depth=1)
    known = {candidate.name.lower(): candidate for candidate in (*candidates(), *beside)}
    wanted = model_name(missing.name).lower()
    if close := difflib.get_close_matches(wanted, known, n=1, cutoff=0.6):
        candidate = known[close[0]]
        whose = f" ({candidate.source}'s {candidate.name})" if candidate.source else ""
        return f"Did you mean {candidate.path}{whose}?"
    return "A model is the path of a .gguf file, hf:OWNER/REPO/FILE.gguf, or starter."


def ollama_name(path: Path) -> str | None:
    """The name of a blob in an Ollama store."""
    if path.parent.name != "blobs":
        return None
    return next((model.name for model in ollama_models(path.parent.parent) if model.path == path), None)


def candidates() -> Iterator[PossibleModel]:
    home = Path.home()
    for store in (paths.from_variable("OLLAMA_MODELS"), home / ".ollama/models", *OLLAMA_SYSTEM_STORES):
        if store:
            yield from ollama_models(store)
    for source, folder in (
        *(("homeserve", folder) for folder in folders.download_dirs()),
        ("Hugging Face", folders.hugging_face_cache()),
        ("LM Studio", lm_studio_setting(home / ".lmstudio/settings.json")),
        ("LM Studio", home / ".lmstudio/models"),
        ("LM Studio", home / ".cache/lm-studio/models"),
        ("llama.cpp", paths.from_variable("LLAMA_CACHE") or platformdirs.user_cache_path("llama.cpp")),
        ("llama.cpp", home / "llama.cpp/models"),
        ("~/models", home / "models"),
    ):
        if folder:
            yield from gguf_files(source, folder)


def lm_studio_setting(settings: Path) -> Path | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return Path(json.loads(settings.read_bytes())["downloadsFolder"])
    return None


def files_under(folder: Path, depth: int) -> Iterator[Path]:
    """Follows links, since models often live on another disk; `depth` also bounds a loop of them."""
    with suppress(OSError, ValueError):
        for path in sorted(folder.iterdir()):
            if not os.path.isdir(path):  # noqa: PTH112 (Path raises where it may not look)
                yield path
            elif depth > 1 and not path.name.startswith("."):
                yield from files_under(path, depth - 1)


def gguf_files(source: str, folder: Path, depth: int = MAX_DEPTH) -> Iterator[PossibleModel]:
    for path in files_under(folder, depth):
        if path.suffix.lower() == ".gguf" and path.name == shard_names(path.name)[0]:
            yield PossibleModel(model_name(path.name), path, source)


def ollama_models(store: Path) -> Iterator[PossibleModel]:
    """A manifest at HOST/NAMESPACE/MODEL/TAG names its weights by digest."""
    for manifest in files_under(store / "manifests", depth=4):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            *parts, tag = manifest.relative_to(store / "manifests").parts
            name = "/".join(parts).removeprefix("registry.ollama.ai/").removeprefix("library/")
            for layer in json.loads(manifest.read_bytes())["layers"]:
                if layer["mediaType"] == OLLAMA_MODEL_LAYER:
                    blob = store / "blobs" / layer["digest"].replace(":", "-")
                    yield PossibleModel(f"{name}:{tag}", blob, "Ollama")
