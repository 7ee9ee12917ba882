"""Validate and compare model names. As in Ollama, case and a `:latest` suffix are ignored."""

import re
from collections.abc import Iterable, Mapping

from homeserve.values.jobs import REQUEST_CLASSES

MOST_FURTHER_MODELS = 16
"""The limit on entries in `models`. Each chat model costs a tokenizer process, loaded or not."""

_NAME = re.compile(r"\w(?:[\w.:/+@-]{0,198}\w)?")
_PLACEHOLDERS = ("", "homeserve", "default", "any")


def canonical(name: str) -> str:
    return name.strip().lower().removesuffix(":latest")


def without_class(name: str) -> str:
    """The canonical name, less a request class that ends it, as in `NAME:voice`."""
    stem, _, suffix = (whole := canonical(name)).rpartition(":")
    return canonical(stem) if suffix in REQUEST_CLASSES else whole


def is_placeholder(name: str) -> bool:
    """Whether a name only says that the default model will do, as in our own commands and examples."""
    return without_class(name) in _PLACEHOLDERS


def is_valid(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def check_names(default_names: Iterable[str], aliases_by_name: Mapping[str, Iterable[str]]) -> None:
    """Raises ValueError unless every name and alias means one model."""
    if len(aliases_by_name) > MOST_FURTHER_MODELS:
        raise ValueError(f"expected at most {MOST_FURTHER_MODELS} models, not {len(aliases_by_name)}")
    meanings = {canonical(name): "the default model" for name in default_names}
    for name, aliases in aliases_by_name.items():
        if not is_valid(name):
            raise ValueError(f"expected names such as coder or qwen3:8b, with no spaces, not {name[:80]!r}")
        for alias in (name, *aliases):
            if (other := meanings.setdefault(canonical(alias), f"`{name}`")) != f"`{name}`":
                raise ValueError(f"{alias!r} names both {other} and `{name}`. Give one of them another name")


def suggest_name(text: str) -> str:
    """Derive a valid model name from a file name."""
    return "-".join(re.findall(r"\w(?:[\w.:+@-]*\w)?", text[:100])) or "model"
