"""A short list of models worth downloading. The list itself is `catalog.yaml`."""

import functools
import re
from pathlib import Path
from typing import Literal

from homeserve.config.documents import read_document
from homeserve.config.settings import Section, Version
from homeserve.config.units import Bytes, Count
from homeserve.models.downloaded import find_download, repository_folders
from homeserve.models.header import Header
from homeserve.models.reference import HubReference, parse_reference


class CacheSketch(Section):
    layers: Count
    kv_heads: Count
    head_size: Count
    fixed_bytes: Bytes = 0
    """The windows or recurrent states of four conversations, whatever their length."""


class ExpertsSketch(Section):
    count: Count
    used: Count
    """How many of a layer's experts one token goes through."""
    size_bytes: Bytes
    """Of every layer's experts together."""


class CatalogFile(Section):
    reference: str
    file_bytes: Bytes


class CatalogModel(CatalogFile):
    name: str
    about: str = ""
    aliases: tuple[str, ...] = ()


class KnownChatModel(CatalogModel):
    """One that is offered today, or that an earlier release offered."""

    projector: CatalogFile | None = None
    drafter: CatalogFile | None = None

    @property
    def on_hub(self) -> HubReference:
        reference = parse_reference(self.reference)
        assert reference
        return reference


class CatalogChatModel(KnownChatModel):
    architecture: str
    cache: CacheSketch
    experts: ExpertsSketch | None = None

    @property
    def bytes_with_drafter(self) -> int:
        return self.file_bytes + (self.drafter.file_bytes if self.drafter else 0)


class CatalogSearchModel(CatalogModel):
    kind: Literal["embedding", "reranking"]


class _Catalog(Section):
    version: Version
    models: tuple[CatalogChatModel, ...]
    retired: tuple[KnownChatModel, ...]
    search: tuple[CatalogSearchModel, ...]


@functools.cache
def _read() -> _Catalog:
    return read_document(Path(__file__).with_suffix(".yaml"), _Catalog)


def read_catalog() -> tuple[CatalogChatModel, ...]:
    return _read().models


def read_search_catalog() -> tuple[CatalogSearchModel, ...]:
    return _read().search


def catalog_names() -> dict[str, CatalogModel]:
    """A name that was retired and is offered again leads to the model that is offered."""
    models = (*_read().retired, *read_catalog(), *read_search_catalog())
    return {name: model for model in models for name in (model.name, *model.aliases)}


def find_in_catalog(name: str) -> CatalogModel | None:
    """Case and punctuation do not count, so `Qwen3.5 9B` is also what Ollama calls `qwen3.5:9b`."""
    wanted = _letters(name.removesuffix(":latest"))
    found = next((model for known, model in catalog_names().items() if _letters(known) == wanted), None)
    if isinstance(found, CatalogChatModel) and not find_download(found.on_hub):
        earlier = (old for old in _read().retired if old.name == found.name and find_download(old.on_hub))
        return next(earlier, found)
    return found


def find_by_file(file: HubReference | Path) -> KnownChatModel | None:
    """The model whose repository this file is from, in whichever quantization."""

    def holds(repository: HubReference) -> bool:
        if isinstance(file, Path):
            return any(map(file.is_relative_to, repository_folders(repository)))
        return file.folder == repository.folder

    return next((model for model in (*read_catalog(), *_read().retired) if holds(model.on_hub)), None)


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
