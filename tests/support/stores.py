"""Put a model where another program would have."""

import hashlib
import json
import shutil
from pathlib import Path


def put(source, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(source, path)


def put_in_ollama(model, store, name, **other_layers):
    """Return the model's blob. Each other layer, such as `projector` or `system`, is a file or text."""
    layers = []
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, source in ({"template": "{{ .Prompt }}"} | other_layers | {"model": model}).items():
        content = source.read_bytes() if isinstance(source, Path) else source.encode()
        digest = hashlib.sha256(content).hexdigest()
        (blob := store / f"blobs/sha256-{digest}").write_bytes(content)
        layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    parts = ["registry.ollama.ai", "library"][: 2 - name.count("/")] + name.replace(":", "/").split("/")
    (manifest := store.joinpath("manifests", *parts)).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"layers": layers}))
    return blob


def put_in_newer_ollama(model, store, name, runner=None, **other_layers):
    """As Ollama 0.40 does: a link to a manifest among the blobs, which with `runner` lists several builds."""
    blob = put_in_ollama(model, store, "staging:tag", **other_layers)
    manifest = (staged := store / "manifests/registry.ollama.ai/library/staging/tag").read_bytes()
    staged.unlink()

    def put_blob(content):
        (store / f"blobs/sha256-{(digest := hashlib.sha256(content).hexdigest())}").write_bytes(content)
        return digest

    digest = put_blob(manifest)
    if runner:
        other = {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:other"}]}
        builds = {"mlx": "0" * 64, "llamacpp": "1" * 64, "ggml": put_blob(json.dumps(other).encode())}
        listed = [{"digest": f"sha256:{d}", "runner": r} for r, d in (builds | {runner: digest}).items()]
        digest = put_blob(json.dumps({"manifests": listed[::-1]}).encode())
    parts = ["ollama.com", "library"][: 2 - name.count("/")] + name.replace(":", "/").split("/")
    (link := store.joinpath("manifests-v2", *parts)).parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(f"../../../../blobs/sha256-{digest}")
    return blob
