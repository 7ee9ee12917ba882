"""Models write sums, and even arrows and degrees, in LaTeX. Browsers can set MathML by themselves."""

import html
import re
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it.rules_inline import StateInline

Node = str | list[Any]

# LaTeX in a reply. A single `$` must touch its formula, with no digit after the last, unlike "$5 or $6".
_FORMULA = re.compile(
    r"\$\$(.{1,2000}?)\$\$|\\\[(.{1,2000}?)\\\]|\\\((.{1,500}?)\\\)"
    r"|(?<![\w$])\$(?!\s)([^$\n`]{1,500})(?<![\s\\])\$(?!\w)",
    re.DOTALL,
)
_MOST_DEPTH = 32
_DISPLAYED = ("$$", "\\[")
_DEFINITION = re.compile(r"\\(def|new|Declare)")  # A macro can expand without bound.


def find_formula(state: StateInline, silent: bool) -> bool:
    """A markdown-it inline rule that matches a LaTeX formula."""
    if not (found := _FORMULA.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        token = state.push("formula", "", 0)
        token.markup, token.content = found[0], found[found.lastindex or 0]
    state.pos = found.end()
    return True


def formula_node(latex: str, as_written: str) -> Node:
    """Convert LaTeX to a MathML node, which browsers render natively. On failure, keep it as text."""
    if _DEFINITION.search(latex):
        return as_written
    display = "block" if as_written.startswith(_DISPLAYED) else "inline"
    try:
        return _node(convert_to_element(latex, display=display))
    except Exception:  # The converter's errors have no common base, and half a formula can raise any.
        return as_written


def _node(element: Element, depth: int = 0) -> Node:
    if depth > _MOST_DEPTH:
        raise ValueError("nested too deeply")
    children = [_node(child, depth + 1) for child in element] or [html.unescape(element.text or "")]
    return [element.tag, {name: value for name, value in element.items() if name != "xmlns"}, children]
