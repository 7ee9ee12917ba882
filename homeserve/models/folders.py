"""The folders that models are looked for in."""

from pathlib import Path

import platformdirs

from homeserve.config import paths


def download_dirs() -> list[Path]:
    """Each holds `hf:` files as OWNER/REPO/FILE. New ones go in the first."""
    return list(dict.fromkeys([paths.models_dir(), paths.user_models_dir(), paths.system_models_dir()]))


def hugging_face_home() -> Path:
    return paths.from_variable("HF_HOME") or platformdirs.user_cache_path("huggingface")


def hugging_face_cache() -> Path:
    return paths.from_variable("HF_HUB_CACHE") or hugging_face_home() / "hub"
