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
