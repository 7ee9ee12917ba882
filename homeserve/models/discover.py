"""Find the models that other programs have already put on this machine."""

import difflib
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from homeserve.config import paths
from homeserve.models import folders, ollama
from homeserve.models.catalog import catalog_names, closest_in_catalog
from homeserve.models.errors import ModelError
from homeserve.models.header import CHAT, Header, Kind, check_kind, model_name, read_header, shard_names

MAX_DEPTH = 6
FORMS = (
    "the path of a .gguf file, OWNER/REPO:QUANT or an address on Hugging Face, a name in Ollama, or starter"
)


@dataclass(frozen=True)
class PossibleModel:
    name: str
    path: Path
    source: str
    """The program whose folder it is in, such as `Ollama` or `LM Studio`."""

    @property
    def reference(self) -> str:
        """What to write as `model`. Ollama's models go by name, since several may share one file."""
        return self.name if self.source == "Ollama" else str(self.path)


@dataclass(frozen=True)
class FoundModel(PossibleModel):
    file_bytes: int
    architecture: str
    tensor_type: str
    trained_tokens: int
    kind: Kind
    problem: str | None
    """Why the engine cannot load it, and what to get instead."""


def find_models(kinds: Collection[Kind] = CHAT) -> list[FoundModel]:
    """List the complete, readable models of `kinds` in the usual folders, once each, sorted by name."""
    found: dict[str, FoundModel] = {}
    files: set[Path] = set()
    for candidate in candidates():
        with suppress(ModelError, OSError, RuntimeError):  # resolve() raises the last on a loop of links
            real_path, in_ollama = candidate.path.resolve(), candidate.source == "Ollama"
            if in_ollama or real_path not in files:
                files.add(real_path)
                header = read_header(candidate.path)
                check_kind(candidate.path, header, kinds)
                found[candidate.reference] = FoundModel(
                    candidate.name,
                    candidate.path,
                    candidate.source,
                    header.file_bytes,
                    header.architecture,
                    header.main_tensor_type,
                    header.trained_tokens,
                    header.kind,
                    explain_ollama_only(candidate.name, header),
                )
    return sorted(found.values(), key=lambda model: model.name.lower())


def explain_ollama_only(name: str, header: Header) -> str | None:
    if not (reason := ollama.ollama_only_reason(header)):
        return None
    cure = "Get a build of it for llama.cpp from Hugging Face, written as OWNER/REPO:Q4_K_M."
    if closest := closest_in_catalog(name, header):
        cure = f"The closest in the catalog is {closest.name}: use {closest.reference}"
    return f"Only Ollama can load this copy of {name}: {reason}. {cure}"


def suggest_model(missing: Path) -> str:
    """Word the advice for a model that was not found, with the closest known name if there is one."""
    known = {name.lower(): model.name for name, model in catalog_names().items()}
    for model in (*candidates(), *gguf_files("", missing.parent, depth=1)):
        known[model.name.lower()] = model.reference
    close = difflib.get_close_matches(model_name(missing.name).lower(), known, n=1, cutoff=0.7)
    advice = f"Did you mean {known[close[0]]}?" if close else f"A model is {FORMS}."
    if missing.suffix != ".gguf" and (closed := ollama.unreadable_store()):
        advice += f" This user may not read Ollama's models in {closed}: join the group that owns it."
    return advice


def candidates() -> Iterator[PossibleModel]:
    home = Path.home()
    yield from (PossibleModel(model.name, model.path, "Ollama") for model in ollama.all_models())
    for source, folder in (
        *(("homeserve", folder) for folder in folders.download_dirs()),
        ("Hugging Face", folders.hugging_face_cache()),
        *(("LM Studio", folder) for folder in lm_studio_folders(home)),
        ("llama.cpp", paths.from_variable("LLAMA_CACHE") or platformdirs.user_cache_path("llama.cpp")),
        ("llama.cpp", home / "llama.cpp/models"),
        ("~/models", home / "models"),
    ):
        yield from gguf_files(source, folder)


def lm_studio_folders(home: Path) -> Iterator[Path]:
    own_homes = [home / ".lmstudio", home / ".cache/lm-studio"]
    with suppress(OSError, ValueError):
        own_homes.insert(0, home / (home / ".lmstudio-home-pointer").read_text().strip())
    for own_home in dict.fromkeys(own_homes):
        with suppress(OSError, ValueError, LookupError, TypeError):
            yield Path(json.loads((own_home / "settings.json").read_bytes())["downloadsFolder"])
        yield own_home / "models"


def gguf_files(source: str, folder: Path, depth: int = MAX_DEPTH) -> Iterator[PossibleModel]:
    for path in folders.files_under(folder, depth):
        if path.suffix.lower() == ".gguf" and path.name == shard_names(path.name)[0]:
            yield PossibleModel(model_name(path.name), path, source)
