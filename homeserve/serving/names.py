"""Finds the preset that a name means, among those that one caller may use."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import cast

from homeserve.config.model_names import canonical, is_placeholder, is_valid, without_class
from homeserve.kinds.embedding.model import EmbeddingModel
from homeserve.kinds.model import Model
from homeserve.kinds.table import KINDS
from homeserve.kinds.text.model import ChatModel
from homeserve.models.header import KIND_NAMES, Kind
from homeserve.serving.presets import Preset
from homeserve.values.errors import RequestError

_MOST_UNKNOWN_NAMES = 32


@dataclass(frozen=True, slots=True)
class Names:
    presets: list[Preset[Model]]
    """The presets that may be used, in the config's order."""
    by_name: Mapping[str, Preset[Model]]
    """Every preset, even one that may not be used, under the canonical form of each of its names."""
    unknown: Counter[str]
    """The names that no model has, and how often each has been asked for."""

    def limited_to(self, allowed: Collection[str]) -> "Names":
        """Leave only the presets that have one of these names. An empty collection sets no limit."""
        if not allowed:
            return self
        kept = {self.by_name.get(canonical(name)) for name in allowed}
        return replace(self, presets=[preset for preset in self.presets if preset in kept])

    @property
    def default(self) -> Preset[ChatModel]:
        """The default model, or the first chat model that may be used in its place. Raises a 403."""
        for preset in self.presets:
            if isinstance(preset.model, ChatModel):
                return cast(Preset[ChatModel], preset)
        raise self._not_allowed("any chat model here")

    def find(self, name: str) -> Preset[Model] | None:
        """Find a preset by its name or an alias, with or without a request class as suffix (`:voice`).

        Raises a 403 for one that may not be used.
        """
        preset = self.by_name.get(canonical(name)) or self.by_name.get(without_class(name))
        if preset and preset not in self.presets:
            raise self._not_allowed(repr(name[:100]))
        return preset

    def count_unknown(self, name: str) -> None:
        """Count a request for a name that no model has, so that the doctor can tell the owner."""
        has_room = name in self.unknown or len(self.unknown) < _MOST_UNKNOWN_NAMES
        if has_room and is_valid(name) and not is_placeholder(name):
            self.unknown[name] += 1

    def resolve(self, name: str) -> Preset[ChatModel]:
        """Find a chat model. An unknown name means the default one, since many apps insist on their own."""
        preset = self.find(name)
        if preset and isinstance(preset.model, ChatModel):
            return cast(Preset[ChatModel], preset)
        if preset:
            raise _wrong_kind(preset, "chat", self.default.name)
        self.count_unknown(name)
        return self.default

    def resolve_embedder(self, name: str, kind: Kind) -> Preset[EmbeddingModel]:
        """Find an embedder or reranker by name, with no fallback: other vectors would spoil an index."""
        offered = [preset for preset in self.presets if preset.model.kind == kind]
        unnamed = not name and kind == "reranking" and len(offered) == 1  # scores are not stored
        preset = offered[0] if unnamed else self.find(name)
        if preset in offered:
            return cast(Preset[EmbeddingModel], preset)
        if not offered and any(other.model.kind == kind for other in self.by_name.values()):
            raise self._not_allowed(f"any {kind} model here")
        names = " or ".join(other.name for other in offered)
        if preset and offered:
            raise _wrong_kind(preset, kind, names)
        cure = f"Ask for {names}, or add this name to its `aliases` if it is that very model."
        cure = cure if offered else KINDS[kind].how_to_add
        message = f"No {kind} model here is named {name[:100]!r}. {cure}"
        raise RequestError(message, 404, "model_not_found", param="model")

    def _not_allowed(self, what: str) -> RequestError:
        names = ", ".join(preset.name for preset in self.presets)
        theirs = f"It may use {names}." if names else "None of its models is served."
        message = f"This key may not use {what}. {theirs} `homeserve key set` on the box changes that."
        return RequestError(message, 403, "model_not_allowed", param="model")


def _wrong_kind(preset: Preset[Model], wanted: Kind, instead: str) -> RequestError:
    task = KINDS[wanted].task
    message = f"{preset.name} is {KIND_NAMES[preset.model.kind]}, so it cannot {task}. Ask for {instead}."
    return RequestError(message, 400, "wrong_model_kind", param="model")
