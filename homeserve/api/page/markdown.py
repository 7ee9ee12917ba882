"""Parse streamed Markdown and LaTeX into a tree of plain data, so that the page never parses markup.

A node is text, or [tag, attributes, children]. The page stores these, so their shape is part of its format.
"""

import html
import re
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.tree import SyntaxTreeNode

Node = str | list[Any]

# LaTeX in a reply. A single `$` must touch its formula, with no digit after the last, unlike "$5 or $6".
_FORMULA = re.compile(
    r"\$\$(.{1,2000}?)\$\$|\\\[(.{1,2000}?)\\\]|\\\((.{1,500}?)\\\)"
    r"|(?<![\w$])\$(?!\s)([^$\n`]{1,500})(?<![\s\\])\$(?!\w)",
    re.DOTALL,
)
_MOST_MATH_DEPTH = 32
_DISPLAYED = ("$$", "\\[")
_DEFINITION = re.compile(r"\\(def|new|Declare)")  # A macro can expand without bound.
_LINK_SCHEMES = ("http://", "https://", "mailto:")
_LINE_MARKS = " \t#>*_+-=`~|:.)0123456789"
_MOST_DEPTH = 8
_LINE_BREAKS = ("<br>", "<br/>", "<br />")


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
        return _math_node(convert_to_element(latex, display=display))
    except Exception:  # The converter's errors have no common base, and half a formula can raise any.
        return as_written


def _math_node(element: Element, depth: int = 0) -> Node:
    if depth > _MOST_MATH_DEPTH:
        raise ValueError("nested too deeply")
    children = [_math_node(child, depth + 1) for child in element] or [html.unescape(element.text or "")]
    return [element.tag, {name: value for name, value in element.items() if name != "xmlns"}, children]


# Link references are off, since a later definition would change text that has already been sent.
_PARSER = MarkdownIt("gfm-like", {"html": False}).disable("reference")
_PARSER.inline.ruler.before("escape", "formula", find_formula)
assert _PARSER.linkify
_PARSER.linkify.set({"fuzzy_link": False})  # or setup.py would be a site in Paraguay


@dataclass(frozen=True, slots=True)
class Patch:
    """An update: keep `kept_blocks` blocks and `kept_parts` parts of the next, then append `blocks`.

    Parts are a list's items, a table's rows and a code block's lines. If any are kept, the first of `blocks`
    holds those that follow them.
    """

    kept_blocks: int
    kept_parts: int
    blocks: list[Node]


class IncrementalMarkdown:
    """Parses Markdown as it streams. It reparses only what may still change, so the cost stays linear."""

    def __init__(self) -> None:
        self._unsettled = ""
        self._kept_blocks = self._kept_parts = 0

    def extend(self, text: str, *, final: bool = False) -> Patch:
        self._unsettled += text.replace("\r", "")
        lines = self._unsettled.split("\n")
        if not final and not lines[-1].strip(_LINE_MARKS):
            lines[-1] = ""  # The dash of a coming item would turn the line above into a heading.
        blocks = _parse("\n".join(lines))
        patch = Patch(self._kept_blocks, self._kept_parts, [_node(block) for block in blocks])
        if patch.blocks and not final:
            _bold_unclosed(patch.blocks)
            self._settle(blocks)
        return patch

    def _settle(self, blocks: list[SyntaxTreeNode]) -> None:
        lines = self._unsettled.split("\n")
        # A line's meaning is final once the next is complete, since that could make it a table's header.
        certain = len(lines) - 2
        begun = [block for block in blocks if _first_line(block) < certain]
        if not begun:
            return
        if len(begun) > 1:
            self._kept_blocks, self._kept_parts = self._kept_blocks + len(begun) - 1, 0
        start = _first_line(begun[-1])
        head_lines, part_starts = _parts(begun[-1])
        if done := [line for line in part_starts[1:] if line < certain]:
            self._kept_parts += len(done)
            self._unsettled = "\n".join(lines[start : start + head_lines] + lines[done[-1] :])
        else:
            self._unsettled = "\n".join(lines[start:])


def _parse(source: str) -> list[SyntaxTreeNode]:
    tokens = _PARSER.parse(source)
    for token in tokens:
        if token.children:  # The parser bounds the depth of blocks, but not that of emphasis.
            shallow = (child for child in token.children if not child.nesting or child.level < _MOST_DEPTH)
            token.children = [child.copy(children=None) if child.children else child for child in shallow]
    return SyntaxTreeNode(tokens).children


def _first_line(node: SyntaxTreeNode) -> int:
    assert node.map
    return node.map[0]


def _parts(block: SyntaxTreeNode) -> tuple[int, list[int]]:
    """Return how many opening lines a block needs to be reparsed, and the first line of each part."""
    match block.type:
        case "bullet_list" | "ordered_list":
            return 0, [_first_line(item) for item in block.children]
        case "table":
            return 2, [_first_line(row) for row in _rows(block)[1:]]
        case "fence":
            return 1, [_first_line(block) + 1 + index for index in range(len(_listing_lines(block)))]
    return 0, []


def _rows(table: SyntaxTreeNode) -> list[SyntaxTreeNode]:
    return [row for section in table.children for row in section.children]


def _listing_lines(block: SyntaxTreeNode) -> list[str]:
    return [f"{line}\n" for line in block.content.removesuffix("\n").split("\n")] if block.content else []


def _node(node: SyntaxTreeNode) -> Node:
    attributes: dict[str, Any] = {}
    match node.type:
        case "text" | "text_special":
            return node.content
        case "softbreak" | "hardbreak":
            return ["br", {}, []]
        case "code_inline":
            return ["code", {}, [node.content]]
        case "formula":
            return formula_node(node.content, node.markup)
        case "fence" | "code_block":
            return ["pre", {"language": "".join(node.info.split()[:1])}, _listing_lines(node)]
        case "table":
            head, *rows = map(_node, _rows(node))
            return ["table", {"head": head}, rows]
        case "link" | "image":  # Never fetch a picture: its URL could leak the chat.
            address = str(node.attrs.get("href") or node.attrs.get("src") or "")
            label = _children(node) or [node.content or address]
            followable = address.lower().startswith(_LINK_SCHEMES)
            return ["a", {"href": address}, label] if followable else ["span", {}, label]
        case "ordered_list":
            attributes["start"] = node.attrs.get("start", 1)
        case "th" | "td":
            if style := node.attrs.get("style"):
                attributes["align"] = str(style).removeprefix("text-align:")
            return [
                node.tag,
                attributes,
                [piece for child in _children(node) for piece in _with_line_breaks(child)],
            ]
    return [node.tag, attributes, _children(node)]


def _children(node: SyntaxTreeNode) -> list[Node]:
    unwrapped = (child.children if child.type == "inline" else [child] for child in node.children)
    return [converted for children in unwrapped for child in children if (converted := _node(child))]


def _with_line_breaks(node: Node) -> list[Node]:
    """Turn `<br>` in a table cell's text into line breaks, since a cell has no other way to have one."""
    if not isinstance(node, str):
        return [node]
    for spelling in _LINE_BREAKS:
        node = node.replace(spelling, "\n")
    first, *others = node.split("\n")
    return [first, *(piece for other in others for piece in (["br", {}, []], other))]


def _bold_unclosed(nodes: list[Node]) -> None:
    """Show the text after a final unclosed `**` as bold, so that no asterisks show while streaming."""
    while nodes and isinstance(last := nodes[-1], list) and last[0] not in ("pre", "code", "math"):
        nodes = last[2]
    if nodes and isinstance(text := nodes[-1], str):
        before, mark, bold = text.rpartition("**")
        if mark and not bold.startswith(" "):
            nodes[-1:] = [before, ["strong", {}, [bold.removesuffix("*")]]]
