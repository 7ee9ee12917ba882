"""Name the parts of a request that nothing has read, for the header `X-Homeserve-Ignored`.

A name is the dotted path to the part, with no positions in it, such as `messages.content.cache_control`.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

Keys = Mapping[str, "Keys"]
"""The keys that are read in a JSON object, each with those below it. A key with none is read whole."""

_MOST_NAME_CHARS = 80
_MOST_HEADER_CHARS = 2048  # nginx allows a reply's headers 4 KiB in all
_NOT_PLAIN = re.compile(r"[^\w .-]", re.ASCII)


def keys(*paths: str) -> Keys:
    """Make `Keys` from dotted paths."""
    below: dict[str, list[str]] = {}
    for first, _, rest in (path.partition(".") for path in paths if path):
        below.setdefault(first, []).append(rest)
    return {name: keys(*rests) for name, rests in below.items()}


def path_to(name: str, path: str) -> str:
    return f"{path}.{name}" if path else name


def unread_keys(fields: Mapping[str, object], path: str, read: Keys | None = None) -> Iterator[str]:
    """Name each key that is not in `read`, at any depth. A null or empty value asks for nothing."""
    for name, value in fields.items():
        below = read.get(name) if read else None
        if value in (None, "", [], {}) or below == {}:
            continue
        for item in value if below and isinstance(value, list) else [value]:
            if below and isinstance(item, dict):
                yield from unread_keys(item, path_to(name, path), below)
            else:
                yield path_to(name, path)


def for_header(names: Iterable[str]) -> tuple[str, ...]:
    """Make names that a client chose plain and short, drop repeats, and count those that do not fit."""
    plain = dict.fromkeys(_NOT_PLAIN.sub("", name[:_MOST_NAME_CHARS]).strip() or "unnamed" for name in names)
    kept: list[str] = []
    chars = 0
    for name in plain:
        if (chars := chars + len(name) + len(", ")) > _MOST_HEADER_CHARS:
            return *kept, f"and {len(plain) - len(kept)} more"
        kept.append(name)
    return tuple(kept)
