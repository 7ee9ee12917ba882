"""Pick a model, or its projector, from a list of files by their names alone."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from homeserve.models.header import model_name, shard_names

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
"""The quantizations to look for when none is named, in llama.cpp's order."""
PROJECTOR_QUANTS = ("F16", "BF16", "Q8_0")
_QUANT = re.compile(
    r"(?<![a-z0-9])(ud-|i1-)?([it]?q\d(_[a-z0-9]+)*|(bf|fp?)(16|32)|(mx|nv)fp4(_moe)?)(?![a-z0-9])",
    re.IGNORECASE,
)
_COMPANION = re.compile(r"(mtp|dflash|dspark|eagle3)-|imatrix", re.IGNORECASE)


def is_projector(file: str) -> bool:
    return "mmproj" in PurePosixPath(file).name.lower()


def main_files(files: Iterable[str]) -> list[str]:
    """One file for each model: no later shards, projectors, draft heads or importance matrices."""
    return [
        file
        for file in files
        if (name := PurePosixPath(file).name) == shard_names(name)[0]
        and not (is_projector(name) or _COMPANION.match(name))
    ]


def with_quant(files: Iterable[str], quant: str) -> list[str]:
    """Keep the files named for exactly this quantization: `F16` does not match `BF16`."""
    word = re.compile(rf"(^|[-._/]){re.escape(quant)}[-./]", re.IGNORECASE)
    return [file for file in files if word.search(file)]


def choose_model(files: Iterable[str], quant: str) -> str | None:
    """Pick the model file with this quantization, or a default one. None if there is no clear choice."""
    models = main_files(files)
    matches = (with_quant(models, wanted) for wanted in ([quant] if quant else DEFAULT_QUANTS))
    if not (found := next(filter(None, matches), models if not quant and len(models) == 1 else [])):
        return None
    # Take the shortest name if the others are its variants (X-UD-Q4_K_M of X-Q4_K_M), and not other models.
    plainest = min(found, key=len)
    return plainest if all(_name_words(plainest) <= _name_words(other) for other in found) else None


def choose_projector(model: str, files: Sequence[str], in_repository: bool) -> str | None:
    """Pick the projector whose name matches the model's. Another model's might load, and be wrong."""
    projectors, subject = list(filter(is_projector, files)), _name_words(model)
    found = [file for file in projectors if _name_words(file) and _name_words(file) <= subject]
    if not found and in_repository:
        found = [file for file in projectors if not _name_words(file)] or projectors
    elif not found and all(_name_words(other) == subject for other in main_files(files)):
        found = [file for file in projectors if not _name_words(file)]
    best = next(filter(None, (with_quant(found, quant) for quant in PROJECTOR_QUANTS)), found)
    return max(best, key=lambda file: len(_name_words(file)), default=None)


def is_quant(text: str) -> bool:
    return _QUANT.fullmatch(text) is not None


def _name_words(file: str) -> set[str]:
    """The words of a file name that identify the model, without its quantization."""
    name = _QUANT.sub("", model_name(PurePosixPath(file).name.lower()))
    return set(re.findall(r"[a-z0-9]+", name)) - {"mmproj", "model", "ggml"}
