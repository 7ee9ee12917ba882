"""Read and parse hand-written YAML, forgiving editors' quirks and recording each key's line."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import yaml

from homeserve.config.image import access_advice
from homeserve.values.errors import ConfigError

Location = tuple[str | int, ...]

_MAX_FILE_BYTES = 4 * 1024**2
_MAX_VALUES = 200_000  # aliases can multiply a small file without bound
_CURLY_QUOTED = re.compile(r"[“„‘](.*)[”“’]")


class _Loader(yaml.SafeLoader):
    """A loader that infers only decimals, true, false and null. YAML 1.1 reads `010` as 8, `off` as false."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_text(self, node: yaml.ScalarNode) -> str:
        quoted = _CURLY_QUOTED.fullmatch(node.value) if node.style is None else None
        return str(quoted[1] if quoted else node.value)


_Loader.add_constructor("tag:yaml.org,2002:str", _Loader.construct_text)
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(0|[1-9][0-9]{0,30})",
    # `16.000` stays text, so that units.py can see that its point may mark thousands.
    "float": r"-?(?![1-9][0-9]{0,2}\.[0-9]{2}0$)[0-9]{1,30}\.[0-9]{1,30}",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def read_text(path: Path) -> str:
    """The file's text with Unix line ends and plain indentation, whatever editor saved it."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise ConfigError(f"{path} does not exist. Check the path.") from None
    except PermissionError:
        raise ConfigError(f"You may not read {path}. {access_advice()}") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Name a YAML file.") from None
    text = decode(raw) if len(raw) <= _MAX_FILE_BYTES else None
    if text is None or "\0" in text:
        raise ConfigError(f"{path} is not a text file of at most 4 MiB. Name a YAML file.")
    return _tidy(text)


def decode(raw: bytes) -> str | None:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252 text. None if it is none of those."""
    # Windows-1252 comes last: it has no byte order mark, and detection libraries mistake some UTF-8 for it.
    for encoding in (json.detect_encoding(raw), "cp1252"):
        with contextlib.suppress(UnicodeDecodeError):
            return raw.decode(encoding)
    return None


def _tidy(text: str) -> str:
    text = re.sub("\r\r\n|\r\n?", "\n", text).replace("\ufeff", "").removesuffix("\x1a")
    # Text pasted from a web page is spaced with no-break spaces, which YAML takes for letters.
    text = re.sub(r"(?m)(?:^|(?<=[:-]))[ \xa0]+", lambda spaces: " " * len(spaces[0]), text)
    text = re.sub(r"(?<=[:,-])\t+|(?<=\S)[ \t]*\t(?= *#)", " ", text)
    text = "\n".join(line.rstrip(" \t\xa0") for line in text.split("\n"))
    if not re.search(r"(?m)^\t* +[^ #]", text):  # with tabs alone, their width cannot matter
        text = re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text)
    return text


def parse(text: str, name: str) -> tuple[object, dict[Location, int]]:
    """The document's value, and the line of every key and list item in it."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None, {}
        lines: dict[Location, int] = {}
        for count, (location, line) in enumerate(_walk(root, (), name)):
            if count > _MAX_VALUES:
                raise ConfigError(f"{name} expands to over {_MAX_VALUES:,} values. Use fewer aliases.")
            lines[location] = line
        return loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_message(error, text, name)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{name}, line {line}: there is a control character. Delete it.") from None
    except RecursionError:
        raise ConfigError(f"{name} is nested too deeply, or an alias contains itself.") from None
    except (ValueError, LookupError, AttributeError):  # what PyYAML's constructors raise on `!!int four`
        raise ConfigError(f"{name}: a value does not fit its !!tag. Remove the tag.") from None


def _walk(node: yaml.Node, at: Location, name: str) -> Iterator[tuple[Location, int]]:
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield (*at, index), item.start_mark.line + 1
            yield from _walk(item, (*at, index), name)
    elif isinstance(node, yaml.MappingNode):
        seen: dict[str, int] = {}
        for key, value in node.value:
            label, line = str(key.value), key.start_mark.line + 1
            if label in seen:  # YAML would keep the last and drop the first in silence
                raise ConfigError(
                    f"{name}, line {line}: `{label}` is already set on line {seen[label]}. Keep one of them."
                )
            seen[label] = line
            yield (*at, label), line
            yield from _walk(value, (*at, label), name)


def _syntax_message(error: yaml.MarkedYAMLError, text: str, name: str) -> str:
    lines = text.rstrip("\n").split("\n")
    # An unclosed quote or bracket is noticed far below the line that needs the fix.
    unclosed = any(word in (error.context or "") for word in ("quoted scalar", "flow", "simple key"))
    mark = error.context_mark if unclosed else error.problem_mark
    index = min(mark.line if mark else 0, len(lines) - 1)
    if "\t" in lines[index]:
        advice = "Indent with spaces, not tabs."
    elif "alias" in f"{error.context} {error.problem}":
        advice = "Put a value that starts with * in quotes."
    elif "single document" in (error.context or ""):
        advice = "Remove the `---` line."
    else:
        advice = "Check the indentation, quotes and brackets here and above, and the space after each colon."
    return f"{name}, line {index + 1}: not valid YAML ({error.problem}). {advice}\n  {lines[index][:100]}"
