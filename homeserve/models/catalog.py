"""A short list of models worth downloading. The list itself is `catalog.yaml`."""

import functools
import re
from pathlib import Path
from typing import Literal

from homeserve.config.documents import read_document
from homeserve.config.settings import Section, Version
from homeserve.config.units import Bytes, Count
from homeserve.models.header import Header


class CacheSketch(Section):
    layers: Count
    kv_heads: Count
    head_size: Count
    fixed_bytes: Bytes = 0
    """The windows or recurrent states of four conversations, whatever their length."""


class CatalogFile(Section):
    reference: str
    file_bytes: Bytes


class CatalogModel(CatalogFile):
    name: str
    about: str
    aliases: tuple[str, ...] = ()


class CatalogChatModel(CatalogModel):
    architecture: str
    cache: CacheSketch
    projector: CatalogFile | None = None


class CatalogSearchModel(CatalogModel):
    kind: Literal["embedding", "reranking"]


class _Catalog(Section):
    version: Version
    models: tuple[CatalogChatModel, ...]
    search: tuple[CatalogSearchModel, ...]


@functools.cache
def _read() -> _Catalog:
    return read_document(Path(__file__).with_suffix(".yaml"), _Catalog)


def read_catalog() -> tuple[CatalogChatModel, ...]:
    return _read().models


def read_search_catalog() -> tuple[CatalogSearchModel, ...]:
    return _read().search


def catalog_names() -> dict[str, CatalogModel]:
    models = (*read_catalog(), *read_search_catalog())
    return {name: model for model in models for name in (model.name, *model.aliases)}


def find_in_catalog(name: str) -> CatalogModel | None:
    """Case and punctuation do not count, so `Qwen3.5 9B` is also what Ollama calls `qwen3.5:9b`."""
    wanted = _letters(name.removesuffix(":latest"))
    return next((model for known, model in catalog_names().items() if _letters(known) == wanted), None)


def closest_in_catalog(ollama_name: str, header: Header) -> CatalogModel | None:
    """The same model if its name says so, in any quantization; else its family's nearest in size."""
    name, _, tag = ollama_name.partition(":")
    family = [
        model for model in read_catalog() if _letters(header.architecture).startswith(model.architecture)
    ]
    nearest = min(family, key=lambda model: abs(model.file_bytes - header.file_bytes), default=None)
    return find_in_catalog(f"{name}:{tag.partition('-')[0]}") or nearest


def _letters(name: str) -> str:
    return re.sub(r"[-_.:\s]", "", name.lower())
