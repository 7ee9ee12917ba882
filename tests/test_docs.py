"""The manual's links lead somewhere, and so do the code's references to it."""

import re
from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]


@cache
def nodes(page, *kinds):
    tree = SyntaxTreeNode(MarkdownIt().enable("table").parse(page.read_text()))
    return [node for node in tree.walk() if node.type in kinds]


def anchors(page):
    """As GitHub makes them."""
    titles = (heading.children[0].content for heading in nodes(page, "heading"))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def local_links(page):
    targets = (node.attrs.get("href") or node.attrs["src"] for node in nodes(page, "link", "image"))
    return [target for target in targets if "://" not in target]


def resolves(link, folder, page=None):
    name, _, anchor = link.partition("#")
    target = folder / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_anchor_resolves(page):
    assert [link for link in local_links(page) if not resolves(link, page.parent, page)] == []


def test_the_readme_leads_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in local_links(README)}
    assert set(PAGES) - linked == {README}


def test_every_page_that_the_code_names_exists():
    folders = ("homeserve", "benchmarks", "drills", "scripts", "profiles", "systemd")
    files = [*ROOT.iterdir(), ROOT / "docs/config.example.yaml"]
    files += [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix != ".pyc"]
    named = {
        (link, file.name)
        for file in files
        if file.is_file()
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text(errors="replace"))
    }
    assert named
    assert [(link, file) for link, file in named if not resolves(link, ROOT)] == []
