"""The models that are converted on the box, from their publishers' safetensors."""

from dataclasses import dataclass
from pathlib import Path

import platformdirs

STARTER = "starter"


@dataclass(frozen=True)
class Recipe:
    """A small model that is converted to GGUF on this machine, from its publisher's safetensors."""

    name: str
    """The name to use in a config."""
    repo: str
    revision: str
    """A fixed commit, because the converter supports only these exact models."""
    file: str
    file_bytes: int

    @property
    def path(self) -> Path:
        return platformdirs.user_cache_path("homeserve") / self.name / self.file


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(
            STARTER,
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "12fd25f77366fa6b3b4b768ec3050bf629380bac",
            "SmolLM2-135M-Instruct-Q8_0.gguf",
            145_000_000,
        ),
        Recipe(
            "all-minilm",
            "sentence-transformers/all-MiniLM-L6-v2",
            "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
            "all-MiniLM-L6-v2-F16.gguf",
            46_000_000,
        ),
    )
}
