"""Read a hand-written YAML file into a pydantic model, with errors that name the line and the fix."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel, ValidationError

from homeserve.config import problems, yaml_text
from homeserve.config.yaml_text import Location
from homeserve.values.errors import ConfigError

ModelT = TypeVar("ModelT", bound=BaseModel)


@dataclass(frozen=True, slots=True)
class Document:
    path: Path
    data: object
    lines: Mapping[Location, int]

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(yaml_text.read_text(path), path)

    @classmethod
    def parse(cls, text: str, path: Path) -> Self:
        data, lines = yaml_text.parse(text, str(path))
        return cls(path, {} if data is None else data, lines)

    def where(self, location: Location) -> str:
        """Name the file and the line of this key, or of its nearest parent that is in the file."""
        while location and location not in self.lines:
            location = location[:-1]
        return f"{self.path}, line {self.lines[location]}" if location else str(self.path)

    def validate(self, model: type[ModelT], key: str | None = None) -> ModelT:
        """Validate the whole document as `model`, or only what is under one top-level key."""
        data = self.data.get(key, {}) if key and isinstance(self.data, dict) else self.data
        try:
            return model.model_validate(data)
        except ValidationError as error:
            messages = (
                f"{self.where((key, *location) if key else location)}: {problem}"
                for location, problem in problems.explain(error, model)
            )
            raise ConfigError("\n".join(messages)) from None


def read_document(path: Path, model: type[ModelT]) -> ModelT:
    """Read a YAML file as `model`, which should forbid extra keys. Raises ConfigError."""
    return Document.read(path).validate(model)
