"""Find the models in Ollama's stores on this machine, and recognize files that only Ollama can load."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from homeserve.config import paths
from homeserve.models.folders import files_under
from homeserve.models.header import Header

SYSTEM_STORES = (
    "usr/share/ollama/.ollama/models",
    "var/lib/ollama/.ollama/models",
    "var/lib/ollama/models",
    "var/lib/ollama",
    "var/snap/ollama/common/models",
    "var/lib/docker/volumes/*ollama*/_data/models",
    "DATA/AppData/ollama*/models",  # CasaOS and ZimaOS
    "mnt/user/appdata/ollama*/models",  # Unraid
)
USER_STORES = (".ollama/models", ".local/share/containers/storage/volumes/*ollama*/_data/models")
SYSTEM_UNITS = ("etc/systemd/system/ollama.service*", "usr/lib/systemd/system/ollama.service")
USER_UNITS = (".config/systemd/user/ollama.service*",)
LAYER_PREFIX = "application/vnd.ollama.image."
MANIFEST_FOLDERS = ("manifests-v2", "manifests")
"""Where a store keeps manifests. Ollama 0.40 and later write the first, which wins if both have a name."""

_STORE_SETTING = re.compile(
    r"""^\s*Environment\s*=.*?(["']?)OLLAMA_MODELS=(?:(["'])(.+?)\2|(.+))""", re.MULTILINE
)
_DROPPED_LAYERS = {"system": "system prompt", "adapter": "LoRA adapter", "messages": "opening messages"}
_OWN_ARCHITECTURES = (
    *("deepseekocr", "glm4moelite", "glmocr", "gptoss"),
    *("mllama", "nemotron_h_omni", "olmo3", "qwen25vl"),
)


@dataclass(frozen=True)
class OllamaModel:
    name: str
    layers: Mapping[str, Path]
    """Its blobs, by what they hold: `model`, `projector`, `system`, `params` and so on."""

    @property
    def path(self) -> Path:
        return self.layers["model"]

    def notes(self) -> tuple[str, ...]:
        """Tell the user which of Ollama's additions (system prompt, parameters) homeserve does not use."""
        dropped = [what for layer, what in _DROPPED_LAYERS.items() if layer in self.layers]
        with suppress(OSError, ValueError, LookupError, AttributeError):
            settings = json.loads(self.layers["params"].read_bytes())
            dropped += [f"{key} {value}" for key, value in settings.items() if key != "stop"]
        if not dropped:
            return ()
        return (f"Only the weights of Ollama's {self.name} are used, not its {', '.join(dropped)}.",)


def stores() -> list[Path]:
    root, home = paths.system_root(), Path.home()
    units = (*_matching(root, SYSTEM_UNITS), *_matching(home, USER_UNITS))
    found = (
        paths.from_variable("OLLAMA_MODELS"),
        *(store for unit in units for store in _stores_set_in(unit)),
        *_matching(home, USER_STORES),
        *_matching(root, SYSTEM_STORES),
    )
    return list(dict.fromkeys(filter(None, found)))


def unreadable_store() -> Path | None:
    """Return an Ollama store that this user has no permission to read, if there is one."""
    for store, folder in itertools.product(stores(), MANIFEST_FOLDERS):
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            try:
                os.scandir(store / folder).close()
            except PermissionError:
                return store
    return None


def all_models() -> Iterator[OllamaModel]:
    for store in stores():
        yield from models_in(store)


def models_in(store: Path) -> Iterator[OllamaModel]:
    """Yield a store's models, from its manifests at HOST/NAMESPACE/MODEL/TAG."""
    seen = set()
    for folder in MANIFEST_FOLDERS:
        for manifest in files_under(store / folder, depth=4):
            with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                *parts, tag = manifest.relative_to(store / folder).parts
                name = full_name(unquote(f"{'/'.join(parts)}:{tag}"))  # a host's port is written as %3A
                if name.lower() not in seen and "model" in (layers := _layers(store, manifest)):
                    seen.add(name.lower())
                    yield OllamaModel(name, layers)


def _layers(store: Path, manifest: Path) -> dict[str, Path]:
    """Map a manifest's layer types to their blobs. Of builds for several runners, prefer llama.cpp's."""

    def blob(entry: Mapping[str, str]) -> Path:
        return store / "blobs" / entry["digest"].replace(":", "-")

    content = json.loads(manifest.read_bytes())
    if builds := content.get("manifests"):
        present = {build.get("runner"): blob(build) for build in builds if blob(build).exists()}
        content = json.loads((present.get("llamacpp") or present["ggml"]).read_bytes())
    return {layer["mediaType"].removeprefix(LAYER_PREFIX): blob(layer) for layer in content["layers"]}


def manifest_folders_of(blob: Path) -> list[Path]:
    """The folders that must be readable to look up a blob's name. Newer manifests link into `blobs`."""
    newer, older = (blob.parent.parent / folder for folder in MANIFEST_FOLDERS)
    return ([newer, blob.parent] if newer.is_dir() else []) + ([older] if older.is_dir() else [])


def full_name(name: str) -> str:
    """Normalize a short name or an ollama.com URL to the name that `ollama list` prints."""
    name = re.sub(r"^((https?://)?(ollama\.com|registry\.ollama\.ai)/)?(library/)?", "", name)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def find_by_name(name: str) -> OllamaModel | None:
    wanted = full_name(name).lower()
    return next((model for model in all_models() if model.name.lower() == wanted), None)


def find_by_blob(path: Path) -> OllamaModel | None:
    if path.parent.name != "blobs":
        return None
    return next((model for model in models_in(path.parent.parent) if model.path == path), None)


def ollama_only_reason(header: Header) -> str | None:
    """Say why llama.cpp cannot load a file that needs Ollama's patches. None for an ordinary file."""
    if header.kind == "projector":
        return None
    architecture, shapes = header.architecture, {tensor.name: tensor.shape for tensor in header.tensors}
    sections = header.get("rope.dimension_sections")
    if architecture in _OWN_ARCHITECTURES:
        return f"llama.cpp has no architecture named {architecture}"
    if any(name.startswith(("v.", "a.", "mm.", "mtp.")) for name in shapes):
        return "it has an image encoder or other extra parts inside it"
    if isinstance(sections, list) and len(sections) == 3:
        return "it has 3 rope sections where llama.cpp needs 4"
    if any(name.endswith(".ssm_dt") or name == "dense.0.weight" for name in shapes) or (
        architecture == "lfm2" and "token_embd_norm.weight" not in shapes
    ):
        return "its tensors have other names than llama.cpp's"
    if architecture in ("gemma3", "gemma3n") and (
        header.get("attention.layer_norm_rms_epsilon") is None
        or shapes.get("token_embd.weight", ())[-1:] != (header.vocabulary_size,)
    ):
        return "its header does not describe its weights as llama.cpp needs"
    return None


def _matching(folder: Path, patterns: tuple[str, ...]) -> Iterator[Path]:
    for pattern in patterns:
        with suppress(OSError):
            yield from sorted(folder.glob(pattern)) if "*" in pattern else [folder / pattern]


def _stores_set_in(unit: Path) -> Iterator[Path]:
    """Yield each OLLAMA_MODELS in a systemd unit file, or in a folder of overrides, last file first."""
    for file in (*reversed(list(files_under(unit, depth=1))), unit):
        with suppress(OSError, ValueError):
            for outer_quote, _, quoted, rest in _STORE_SETTING.findall(file.read_text()):
                yield Path(quoted or rest.partition(outer_quote or " ")[0])
