"""Make up request bodies from a client's own types, with a different mark in every text.

A picture or a file holds its mark in base64. Objects also get unknown keys, and lists unknown items.
"""

import base64
import json
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import get_args, get_origin

import pydantic
import typing_extensions

_DEEPEST = 9
"""Below this depth only required keys are filled, so that types that hold themselves come to an end."""


@dataclass
class Mark:
    text: str
    sent: str
    """As the body spells it."""
    steps: tuple
    """From the body down to the mark: each container, with the key or the index that is taken in it."""

    @property
    def keys(self):
        return [key for _, key in self.steps if isinstance(key, str)]

    @property
    def objects(self):
        return [container for container, _ in self.steps if isinstance(container, dict)]

    @property
    def types(self):
        return [each["type"] for each in self.objects if isinstance(each.get("type"), str)]


@cache
def fields_of(shape):
    """Each key of a TypedDict or a pydantic model, with its type and whether it is required."""
    if issubclass(shape, pydantic.BaseModel):
        shape.model_rebuild()
        return {f.alias or name: (f.annotation, f.is_required()) for name, f in shape.model_fields.items()}
    hints = typing_extensions.get_type_hints(shape, include_extras=True)
    return {name: (hint, "Required[" in str(hint)[:27]) for name, hint in hints.items()}


def choices_of(hint):
    """The types in a union, without None and without annotations."""
    origin = get_origin(hint)
    if hasattr(hint, "__value__"):
        return choices_of(hint.__value__)
    if origin in (typing.Annotated, typing.Required, typing.NotRequired):
        return choices_of(get_args(hint)[0])
    if origin in (typing.Union, types.UnionType):
        return [choice for each in get_args(hint) for choice in choices_of(each)]
    return [] if hint is type(None) else [hint]


def _is_object(hint):
    return typing_extensions.is_typeddict(hint) or (
        isinstance(hint, type) and not get_origin(hint) and issubclass(hint, pydantic.BaseModel)
    )


class Planter:
    def __init__(self, random, overrides):
        """`overrides` gives the type to use for a key, where the client's own says too little."""
        self.marks = []
        self._random, self._overrides = random, overrides

    def fill(self, container, key, hint, steps=()):
        """Put a value of this type into a dict or at the end of a list."""
        steps = (*steps, (container, key))
        value = self._value(self._random.choice(choices_of(self._overrides.get(key, hint)) or [None]), steps)
        container.append(value) if isinstance(container, list) else container.update({key: value})

    def add_unknown_key(self, container, steps=()):
        self.fill(container, f"newKey{len(self.marks)}", str, steps)

    def _value(self, hint, steps):
        origin, random = get_origin(hint), self._random
        if _is_object(hint):
            return self._object(hint, steps)
        if origin in (typing.Literal, typing_extensions.Literal):
            return random.choice(get_args(hint))
        if hint in (object, typing.Any, dict) or (origin and issubclass(origin, Mapping)):
            self.fill(made := {}, "description", str, steps)
            return made
        if origin:
            return self._list(get_args(hint)[0], steps)
        simple = {None: None, bool: random.random() < 0.5, int: 1, float: 0.5}
        return simple[hint] if hint in simple else self._text(steps)

    def _object(self, hint, steps):
        made, fields = {}, fields_of(hint)
        for key in sorted(fields, key=lambda key: key != "type"):
            optional = len(steps) < _DEEPEST and self._random.random() < 0.7
            if fields[key][1] or key in ("type", "name", "function") or optional:
                self.fill(made, key, fields[key][0], steps)
        if self._random.random() < 0.3:
            self.add_unknown_key(made, steps)
        return made

    def _list(self, hint, steps):
        made = []
        for _ in range(self._random.randint(1, 3 if len(steps) < _DEEPEST / 2 else 2)):
            self.fill(made, len(made), hint, steps)
            if isinstance(made[-1], dict) and "type" in made[-1] and self._random.random() < 0.15:
                self.add_unknown_item(made, steps)
        return made

    def add_unknown_item(self, items, steps):
        item = {"type": f"newType{len(self.marks)}"}
        for key in ("note", "encrypted_content"):
            self.fill(item, key, str, (*steps, (items, len(items))))
        items.append(item)

    def _text(self, steps):
        mark = Mark(f"mark{len(self.marks)}x", "", steps)
        self.marks.append(mark)
        key, kind = mark.keys[-1], mark.objects[-1].get("type")
        picture = base64.b64encode(b"\0" + mark.text.encode()).decode()
        if key == "arguments":
            mark.sent = json.dumps({"first": mark.text})
        elif key == "file_data":
            mark.sent = f"data:text/plain;base64,{base64.b64encode(mark.text.encode()).decode()}"
        elif "image_url" in mark.keys[-2:] and key in ("image_url", "url"):
            mark.sent = f"data:image/png;base64,{picture}"
        elif (
            key == "images"
            or (key == "data" and kind != "text")
            or (key, kind) == ("result", "image_generation_call")
        ):
            mark.sent = picture
        else:
            mark.sent = f"https://{mark.text}.example" if key.endswith("url") else mark.text
        return mark.sent
