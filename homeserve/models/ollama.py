"""Find the models in Ollama's stores on this machine, and recognize files that only Ollama can load."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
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
_OWN_ARCHITECTURES = (
    *("deepseekocr", "glm4moelite", "glmocr", "gptoss"),
    *("mllama", "nemotron_h_omni", "olmo3", "qwen25vl"),
)


@dataclass(frozen=True)
class OllamaModel:
    name: str
    layers: Mapping[str, Path]
    """Its blobs, by what they hold: `model`, `projector`, `system`, `params` and so on."""
    manifest: Path
    derived: bool = False
    """Whether a Modelfile made it from another of Ollama's models."""

    @property
    def path(self) -> Path:
        return self.layers["model"]

    @property
    def additions(self) -> tuple[bool, int]:
        """A key that sorts a base model before the custom ones that were made from it."""
        return self.derived, len(self.layers)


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
    """Yield each name once, from the first store that has it."""
    seen = set()
    for model in itertools.chain.from_iterable(map(models_in, stores())):
        if model.name.lower() not in seen:
            seen.add(model.name.lower())
            yield model


def models_in(store: Path) -> Iterator[OllamaModel]:
    """Yield a store's models, from its manifests at HOST/NAMESPACE/MODEL/TAG."""
    seen = set()
    for folder in MANIFEST_FOLDERS:
        for manifest in files_under(store / folder, depth=4):
            with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                name = _name_of(manifest.relative_to(store / folder).parts)
                if name.lower() not in seen:
                    model = _read_manifest(name, store, manifest)
                    seen.add(name.lower())
                    yield model


def _name_of(manifest_parts: Sequence[str]) -> str:
    *parts, tag = manifest_parts
    return full_name(unquote(f"{'/'.join(parts)}:{tag}"))  # a host's port is written as %3A


def _read_manifest(name: str, store: Path, manifest: Path) -> OllamaModel:
    """Raises LookupError if it has no GGUF weights. Of builds for several runners, prefer llama.cpp's."""

    def blob(entry: Mapping[str, str]) -> Path:
        return store / "blobs" / entry["digest"].replace(":", "-")

    content = json.loads(manifest.read_bytes())
    if builds := content.get("manifests"):
        present = {build.get("runner"): blob(build) for build in builds if blob(build).exists()}
        content = json.loads((present.get("llamacpp") or present["ggml"]).read_bytes())
    layers = {layer["mediaType"].removeprefix(LAYER_PREFIX): layer for layer in content["layers"]}
    derived = bool(re.fullmatch(r"\w[\w./-]*:[\w.-]+", layers["model"].get("from", "")))  # or else a file
    return OllamaModel(name, {kind: blob(layer) for kind, layer in layers.items()}, manifest, derived)


def _store_of(path: Path) -> Path | None:
    """The store that this would be a blob or a manifest of."""
    if path.parent.name == "blobs":
        return path.parent.parent
    return next((folder.parent for folder in path.parents[3:4] if folder.name in MANIFEST_FOLDERS), None)


def folders_of(path: Path) -> list[Path]:
    """The folders that must be readable to load the model of a blob or a manifest. None for other files."""
    store = _store_of(path)
    manifests = [store / name for name in MANIFEST_FOLDERS if store and (store / name).is_dir()]
    return [*manifests, store / "blobs"] if store and manifests else []


def full_name(name: str) -> str:
    """Normalize a short name or an ollama.com URL to the name that `ollama list` prints."""
    name = re.sub(r"^((https?://)?(ollama\.com|registry\.ollama\.ai)/)?(library/)?", "", name)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def find_by_name(name: str) -> OllamaModel | None:
    wanted = full_name(name).lower()
    return next((model for model in all_models() if model.name.lower() == wanted), None)


def find_by_path(path: Path) -> OllamaModel | None:
    """Find the model of a manifest, or the plainest of the models whose weights a blob holds."""
    if not (store := _store_of(path)):
        return None
    name = _name_of(path.parts[-4:])  # a manifest goes by this, since an upgrade of Ollama may move it
    found = (model for model in models_in(store) if model.path == path or model.name == name)
    return min(found, key=lambda model: model.additions, default=None)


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
