"""Follow a recipe: download a publisher's safetensors and convert them to a GGUF."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from homeserve.models.download import claim_folder, download_files, publish
from homeserve.models.errors import ModelError
from homeserve.models.header import Header, read_header
from homeserve.models.hub import Hub
from homeserve.models.progress import Progress, no_progress
from homeserve.models.recipes import Recipe
from homeserve.models.reference import HubReference

DESCRIPTION_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json")
WEIGHTS_FILE = "model.safetensors"


def build(recipe: Recipe, progress: Progress = no_progress) -> Path:
    """Download a recipe's safetensors and convert them to a GGUF, unless that exists. Return its path."""
    path = recipe.path
    with claim_folder(path.parent, progress) as lock:
        if not path.exists():  # Another process may have built it while this one waited.
            sources, partial = path.parent / "sources", path.with_suffix(".part")
            download(recipe, (*DESCRIPTION_FILES, WEIGHTS_FILE), sources, progress, recipe.file_bytes)
            progress(f"Converting the {recipe.name} model to GGUF", 0, 0)
            convert(recipe, sources, partial, lock)
            publish(partial, path)
            shutil.rmtree(sources)
    return path


def preview(recipe: Recipe, progress: Progress | None) -> Header:
    """Return the header that a recipe's model will have, downloading only its 2 MB of metadata."""
    with tempfile.TemporaryDirectory() as temporary, claim_folder(Path(temporary), no_progress) as lock:
        folder = Path(temporary)
        download(recipe, DESCRIPTION_FILES, folder, progress)
        convert(recipe, folder, folder / recipe.file, lock)
        return read_header(folder / recipe.file, keep_bytes=True)


def download(
    recipe: Recipe, names: Sequence[str], folder: Path, progress: Progress | None = None, extra_bytes: int = 0
) -> None:
    with closing(Hub(progress)) as hub:
        files = [hub.open(HubReference(recipe.repo, name, recipe.revision)) for name in names]
        folder.mkdir(exist_ok=True)
        download_files(
            files, folder, f"Downloading the {recipe.name} model", progress or no_progress, extra_bytes
        )


def convert(recipe: Recipe, sources: Path, out: Path, lock: int) -> None:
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
