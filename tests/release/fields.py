"""Compare JSON with the fields that the release gave it.

`fields.yaml` mirrors each output. A list holds one item, which stands for all. A leaf is a type (`string`,
`integer`, `number`, `boolean`), with ` or null` if it may be missing; `any`; or `=` and a value in JSON.
"""

import json
from collections import defaultdict
from functools import cache
from pathlib import Path

import yaml

RELEASE = Path(__file__).with_name("0.1.0")
TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "list",
    dict: "object",
}


@cache
def released(name):
    """One of the release's data files. JSON is YAML too, but for its exponents."""
    text = (RELEASE / name).read_text(encoding="utf-8")
    return json.loads(text) if name.endswith(".json") else yaml.safe_load(text)


def walk(value, path=""):
    yield path, value
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from walk(inner, f"{path}.{name}")
    elif isinstance(value, list):
        for inner in value:
            yield from walk(inner, f"{path}[]")


def broken_promises(fields, outputs):
    """Each field must be in at least one of the outputs, and of its type wherever it is."""
    found = defaultdict(list)
    for output in outputs:
        for path, value in walk(output):
            found[path].append(value)
    for path, promise in walk(fields):
        values = found.get(path)
        if not values:
            yield f"{path} is gone"
        elif not isinstance(promise, str) or promise == "any":
            continue
        elif promise.startswith("="):
            if promise[1:] not in map(json.dumps, values):
                yield f"{path} was {promise[1:]} and is now {values[0]!r}"
        else:
            allowed = promise.replace("number", "number or integer").split(" or ")
            if others := {TYPES[type(value)] for value in values}.difference(allowed):
                yield f"{path} was {promise} and is now {' or '.join(others)}"


def assert_fields(name, *outputs):
    broken = list(broken_promises(released("fields.yaml")[name], outputs))
    assert not broken, f"{name}: {'; '.join(broken)}"


def kept(old, new):
    """`new` without whatever has been added to `old` since, so that the two compare equal."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: kept(old[name], value) for name, value in new.items() if name in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(kept, old, new))
    return new
