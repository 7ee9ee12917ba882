"""Respells JavaScript's and Python's regular expressions in the stricter dialect of our Rust libraries."""

import re

_ESCAPE = r"\\[pPux]\{[^{}]*\}|\\."
_PART = re.compile(
    rf"(?P<anything>\[\^\](?![^\[]*\]))|(?P<set>\[\^?\]?(?:\\.|[^\]\\])*\])|{_ESCAPE}"
    r"|(?P<repeat>\{(?:\d+,?\d*|,\d+)\})|\(\?(?:P<|<?[=!])|.",
    re.DOTALL,
)
_SET_MEMBER = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_CLASS_ESCAPE = re.compile(r"\\[dDsSwWpP]")
_BEYOND_GRAMMARS = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")
_RESPELLED = {r"\A": "^", r"\Z": "$", r"\z": "$", "(?P<": "(?<", "{": r"\{", "}": r"\}", "]": r"\]"}
_RESPELLED_IN_SET = {r"\b": r"\x08", "[": r"\[", "]": r"\]", "&": r"\x26", "~": r"\x7e"}


def portable(pattern: str) -> str:
    """Rewrite a JavaScript or Python regular expression in the stricter syntax of Rust's libraries."""
    return _PART.sub(_portable_part, pattern)


def needs_backtracking(pattern: str) -> bool:
    """Whether a pattern has look-around, word boundaries or back-references, which no grammar can."""
    return any(_BEYOND_GRAMMARS.fullmatch(part[0]) for part in _PART.finditer(pattern))


def _portable_part(part: re.Match[str]) -> str:
    match part.lastgroup:
        case "anything":
            return r"[\s\S]"
        case "set":
            return _portable_set(part[0])
        case "repeat":
            return part[0].replace("{,", "{0,")
    return _RESPELLED.get(part[0]) or _portable_escape(part[0])


def _portable_set(text: str) -> str:
    """Escape what Rust misreads in a character class: `[`, `&&`, `~~`, `--`, and a `-` next to `\\w`."""
    opener = "[^" if text.startswith("[^") else "["
    members, spelled = _SET_MEMBER.findall(text[len(opener) : -1]), list[str]()
    for before, member, after in zip(["", *members], members, [*members[1:], ""], strict=False):
        is_range = before and after and spelled[-1] != "-" and spelled[-2:-1] != ["-"]
        if member == "-" and (not is_range or _CLASS_ESCAPE.match(before) or _CLASS_ESCAPE.match(after)):
            member = r"\-"
        spelled.append(_RESPELLED_IN_SET.get(member) or _portable_escape(member))
    return f"{opener}{''.join(spelled)}]"


def _portable_escape(text: str) -> str:
    """Rewrite a needless escape, which Rust may misread: to it, `\\<` is the start of a word."""
    if len(text) != 2 or text[0] != "\\" or text[1] in r"\.+*?()|[]{}^$":
        return text
    if text[1] == "0":
        return r"\x00"
    if not text[1].isascii():
        return text[1]
    return text if text[1].isalnum() else f"\\x{ord(text[1]):02x}"
