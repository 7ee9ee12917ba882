"""Flatten, change and merge nested settings, by dotted keys such as "limits.slots"."""

from collections.abc import Iterator, Mapping


def flatten(tree: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Nested settings as pairs such as ("limits.slots", 4)."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def with_changes(tree: Mapping[str, object], changes: Mapping[str, object]) -> dict[str, object]:
    changed = dict(tree)
    for key, value in changes.items():
        first, *rest = key.split(".")
        for name in reversed(rest):
            value = {name: value}
        changed = merged(changed, {first: value})
    return changed


def merged(under: Mapping[str, object], over: Mapping[str, object]) -> dict[str, object]:
    both = dict(under)
    for key, value in over.items():
        below = both.get(key)
        both[key] = (
            merged(below, value) if isinstance(below, Mapping) and isinstance(value, Mapping) else value
        )
    return both
