"""Change or remove one value in YAML text, leaving every other character, comments included, where it is."""

import re
import sys
from collections.abc import Mapping, Sequence

import yaml

_INDENT = 2


def with_value(text: str, key: Sequence[str], value: object, comments: Mapping[str, str]) -> str:
    """Set `key` in valid YAML that is a mapping or empty. A new line gets its comment from `comments`."""
    text = text if text.endswith("\n") or not text else text + "\n"
    node = yaml.compose(text, yaml.SafeLoader)
    if not isinstance(node, yaml.MappingNode):
        return text + _block(key, 0, value, 0, comments)
    for depth, name in enumerate(key):
        entry = next(((k, v) for k, v in node.value if k.value == name), None)
        if entry is None:
            return _added(text, node, key, depth, value, comments)
        label, child = entry
        if depth + 1 < len(key) and isinstance(child, yaml.MappingNode) and child.value:
            node = child
            continue
        head, tail = text[: text.index(":", label.end_mark.index) + 1], text[_end(child) :]
        if depth + 1 == len(key) and isinstance(child, yaml.SequenceNode) and not child.flow_style:
            return _with_items(text, len(head), child, value)
        if depth + 1 == len(key) or node.flow_style:
            return f"{head} {_inline(_nested(key[depth + 1 :], value))}{tail}"
        rest_of_line, _, tail = tail.partition("\n")  # an empty section
        lines = _block(key, depth + 1, value, label.start_mark.column + _INDENT, comments)
        return f"{head}{rest_of_line}\n{lines}{tail}"
    return text


def without(text: str, section: str, name: str) -> str:
    """Remove an entry of a top-level section, with the comments inside it. Those above it stay."""
    text = text if text.endswith("\n") else text + "\n"
    root = yaml.compose(text, yaml.SafeLoader)
    assert root
    entries = next((node for label, node in root.value if label.value == section), None)
    labels = [label.value for label, _ in entries.value] if entries else []
    if not entries or name not in labels:  # it is merged in from an anchor
        return text
    label, child = entries.value[index := labels.index(name)]
    start, end = label.start_mark.index, _end(child)
    if not entries.flow_style:
        start, end = text.rfind("\n", 0, start) + 1, text.index("\n", end - 1) + 1
    elif comma := re.match(r"\s*, *", text[end:]):
        end += comma.end()
    elif index and (comma := re.search(r", *$", text[:start])):
        start = comma.start()
    return text[:start] + text[end:]


def _with_items(text: str, after_colon: int, items: yaml.SequenceNode, value: object) -> str:
    """Change a list that has a line for each item. The items that stay keep their lines and comments."""
    wanted = list(value) if isinstance(value, list) else []
    edited, at = text[:after_colon] + ("" if wanted else f" {_inline(value)}"), after_colon
    for item in items.value:
        dash = text.rindex("-", 0, item.start_mark.index)
        start, end = text.rindex("\n", 0, dash) + 1, text.index("\n", _end(item) - 1) + 1
        if wanted and item.value == str(wanted[0]):
            edited += text[at:end]
            del wanted[0]
        else:
            edited += text[at:start]
        at = end
    added = (f"{text[start:dash]}- {_inline(item)}\n" for item in wanted)
    return edited + "".join(added) + text[at:]


def _added(
    text: str,
    mapping: yaml.MappingNode,
    key: Sequence[str],
    depth: int,
    value: object,
    comments: Mapping[str, str],
) -> str:
    if mapping.flow_style:
        entry = _inline(_nested(key[depth:], value))[1:-1]
        at = _end(mapping.value[-1][1]) if mapping.value else _end(mapping) - 1
        return f"{text[:at]}{', ' if mapping.value else ''}{entry}{text[at:]}"
    at = text.index("\n", _end(mapping) - 1) + 1
    lines = _block(key, depth, value, mapping.value[0][0].start_mark.column, comments)
    starts_a_section = depth == 0 and len(key) > 1
    return text[:at] + ("\n" if starts_a_section else "") + lines + text[at:]


def _end(node: yaml.Node) -> int:
    """The offset where a node's text ends. A block's own end mark would include the comments after it."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return _end(last[1] if isinstance(node, yaml.MappingNode) else last)
    return int(node.end_mark.index)


def _block(key: Sequence[str], first: int, value: object, column: int, comments: Mapping[str, str]) -> str:
    lines = []
    for depth in range(first, len(key)):
        margin = " " * (column + _INDENT * (depth - first))
        if comment := comments.get(".".join(key[: depth + 1])):
            lines.append(f"{margin}# {comment}\n")
        rest = f" {_inline(value)}" if depth + 1 == len(key) else ""
        lines.append(f"{margin}{yaml.safe_dump(key[depth], allow_unicode=True).splitlines()[0]}:{rest}\n")
    return "".join(lines)


def _nested(key: Sequence[str], value: object) -> object:
    return {key[0]: _nested(key[1:], value)} if key else value


def _inline(value: object) -> str:
    """Format a value as one line of YAML, quoted so that it is safe in a block and between braces."""
    return yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=sys.maxsize)[1:-2]
