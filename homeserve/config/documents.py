"""Read a hand-written YAML file into a pydantic model, with errors that name the line and the fix."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from homeserve.config import yaml_text
from homeserve.config.yaml_text import Location
from homeserve.values.errors import ConfigError
from homeserve.values.text import counted

ModelT = TypeVar("ModelT", bound=BaseModel)
_MAX_SHOWN = 8
_BOUNDS = {"ge": "at least", "gt": "more than", "le": "at most", "lt": "less than"}
_EXPECTED = {
    "model_type": "`key: value` lines, with a space after each colon",
    "dict_type": "`key: value` lines, with a space after each colon",
    "tuple_type": "a list, such as [a, b]",
    "list_type": "a list, such as [a, b]",
    "string_type": "text",
    "string_too_short": "some text",
    "path_type": "a path",
}
_OUR_NAMES = {
    "keep_alive": "idle_sleep_s",
    "num_ctx": "context",
    "num_predict": "max_tokens",
    "num_parallel": "slots",
    "num_batch": "step_tokens",
    "num_gpu": "layers",
    "num_thread": "threads",
}
"""The names that people know from Ollama, and the key that does the same here."""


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
                for location, problem in explain_errors(error, model)
            )
            raise ConfigError("\n".join(messages)) from None


def read_document(path: Path, model: type[ModelT]) -> ModelT:
    """Read a YAML file as `model`, which should forbid extra keys. Raises ConfigError."""
    return Document.read(path).validate(model)


def explain_errors(error: ValidationError, model: type[BaseModel]) -> list[tuple[Location, str]]:
    """Reword pydantic's errors for the person who typed the file: one sentence per faulty key."""
    details = error.errors(include_url=False)
    # A mistyped key also leaves the real one missing; the first is the one to fix.
    mistyped = {detail["loc"][:-1] for detail in details if _is_unknown_key(detail)}
    found: dict[Location, str] = {}
    for detail in details:
        location = tuple(part for part in detail["loc"] if part != "[key]")
        if _is_unknown_key(detail):
            found.setdefault((*location[:-1], str(location[-1])), _unknown_key(location, model))
        elif detail["type"] == "missing":
            if location[:-1] not in mistyped:
                found.setdefault(location, f"`{dotted(location)}` is missing. Add it.")
        elif detail["type"] == "too_short" and any(place[: len(location)] == location for place in found):
            continue  # pydantic counts only the valid items, and the others have been named
        elif not any(location[: len(place)] == place for place in found):
            found[location] = _bad_value(location, detail)
    return list(found.items())[:_MAX_SHOWN]


def dotted(location: Location) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")


def _is_unknown_key(detail: ErrorDetails) -> bool:
    return detail["type"] in ("extra_forbidden", "invalid_key") or detail["loc"][-1:] == ("[key]",)


def _bad_value(location: Location, detail: ErrorDetails) -> str:
    value, context = detail["input"], detail.get("ctx", {})
    if bound := next((name for name in _BOUNDS if name in context), None):
        reason = f"expected {_BOUNDS[bound]} {context[bound]:,}"
    elif detail["type"] == "literal_error":
        reason = "expected " + context["expected"].replace("'", "")
    elif detail["type"] == "too_short":
        reason = f"expected at least {counted(context['min_length'], 'item')}"
    elif detail["type"] in _EXPECTED:
        reason = f"expected {_EXPECTED[detail['type']]}"
    else:
        reason = detail["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    subject = f"`{dotted(location)}`" if location else "the file"
    if value is None:
        subject += " is empty"
    elif isinstance(value, str | int | float):
        subject += f" is {repr(value)[:80]}" if location else f" holds only {repr(value)[:80]}"
    return f"{subject}: {reason.rstrip('.')}."


def _unknown_key(location: Location, model: type[BaseModel]) -> str:
    *parent, typed = location
    name, section = str(typed), tuple(part for part in parent if isinstance(part, str))
    problem = f"unknown key `{dotted((*parent, name))}`."
    if ":" in name or "=" in name:
        return f"{problem} Write `key: value`, with a space after the colon."
    if name.isdecimal():
        return f"{problem} Between braces a comma ends a value, so write the number without one."
    known = list(_keys(model, ()))
    siblings = [key[-1] for key in known if _fits(key[:-1], section) and key[-1] != "*"]
    word = name.lower().replace("-", "_")
    word = _OUR_NAMES.get(word, word)
    # A valid key in the wrong section is likelier than a typo, so look for that first. Inside a named entry,
    # such as one of `models`, prefer that entry's own keys.
    own = [(*section[:2], *key[2:]) for key in known if key[:2] == (*section[:1], "*") and section[1:]]
    elsewhere = [key for key in (*own, *known) if key[-1] == word.rpartition(".")[2] and "*" not in key]
    if elsewhere and word not in siblings:
        *home, leaf = elsewhere[0]
        place = f"indented under `{'.'.join(home)}:`" if home else "at the top level"
        return f"{problem} Did you mean `{'.'.join(elsewhere[0])}`? Write `{leaf}:` {place}."
    nearest = difflib.get_close_matches(word, siblings, n=1) or [
        key for key in siblings if key.startswith(word) or word.startswith(key) or word.endswith(key)
    ]
    if nearest:
        return f"{problem} Did you mean `{dotted((*parent, nearest[0]))}`?"
    return f"{problem} The keys here are {', '.join(dict.fromkeys(siblings))}."


def _fits(pattern: tuple[str, ...], section: tuple[str, ...]) -> bool:
    return len(pattern) == len(section) and all(a in (b, "*") for a, b in zip(pattern, section, strict=True))


def _keys(annotation: object, at: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Every valid key path. List indexes are left out, and `*` stands for a name of the writer's choice."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        children = {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
    elif get_origin(annotation) is dict:
        key, value = get_args(annotation)
        children = dict.fromkeys(get_args(key) if get_origin(key) is Literal else ["*"], value)
    else:
        for argument in get_args(annotation):
            yield from _keys(argument, at)
        return
    for name, child in children.items():
        yield (*at, name)
        yield from _keys(child, (*at, name))
