"""Widgets that the wizard and the dashboard share."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Vertical
from textual.geometry import Region
from textual.screen import ModalScreen
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Label

from homeserve.tui.roles import screen_console

Drawing = Callable[[int, int], Sequence[Text]]
"""A function that is given a width and a height, and returns the lines of text to show."""


class Lines(Widget):
    """A widget that shows the lines of a `Drawing`. Give it a height, since it does not size itself.

    Only lines that changed are painted again, and a hidden drawing is never called. That keeps a screen that
    updates every second cheap, on the box and over SSH.
    """

    DEFAULT_CSS = """
    Lines { height: 1fr; }
    .panel {
        border: round $role-faint;
        border-title-color: $foreground;
        border-title-style: bold;
        border-subtitle-color: $role-muted;
        padding: 0 1;
    }
    """
    SCOPED_CSS = False
    ALLOW_SELECT = False

    def __init__(self, title: str | None = None, *, id: str | None = None) -> None:
        """Make the widget. With a title, it is drawn as a panel with a border."""
        super().__init__(id=id, classes="panel" if title else None)
        self.border_title = title
        self._drawing: Drawing = lambda width, height: ()
        self._lines: Sequence[Text] = ()

    def show(self, drawing: Drawing) -> None:
        self._drawing = drawing
        width, height = self.size
        if not width or not height:
            return
        before, self._lines = self._lines, drawing(width, height)
        changed = [y for y in range(height) if _look(before, y) != _look(self._lines, y)]
        if changed:
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def on_resize(self) -> None:
        self.show(self._drawing)

    def on_show(self) -> None:
        self.show(self._drawing)

    def render_line(self, y: int) -> Strip:
        base = self.rich_style
        if y >= len(self._lines):
            return Strip.blank(self.size.width, base)
        # Assembling turns the line's own style into a span: `render` drops it otherwise.
        console = screen_console("dark" if self.app.current_theme.dark else "light")
        segments = Text.assemble(self._lines[y]).render(console)
        return Strip(segments).apply_style(base).adjust_cell_length(self.size.width, base)


def _look(lines: Sequence[Text], y: int) -> object:
    return (lines[y], lines[y].style) if y < len(lines) else None


def set_caption(panel: Widget, text: str) -> None:
    """Set the note in the lower border only if it is new, since that repaints the whole panel."""
    if text != panel.border_subtitle:
        panel.border_subtitle = text


class Confirm(ModalScreen[bool]):
    """A dialog that asks a question to be answered with y or n. Its text is never read as markup."""

    DEFAULT_CSS = """
    Confirm { align: center middle; background: $background 60%; }
    Confirm > Vertical {
        width: 60; max-width: 100%; height: auto; padding: 1 2;
        border: round $primary; background: $surface;
    }
    Confirm Label { width: 100%; }
    Confirm #question { text-style: bold; }
    Confirm #detail { color: $role-muted; margin: 1 0; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [("y", "dismiss(True)"), ("n,escape,q", "dismiss(False)")]

    def __init__(self, question: str, detail: str, yes: str, no: str) -> None:
        super().__init__()
        self._question, self._detail = question, detail
        self._keys = f"[b $primary]y[/] {yes}    [b $primary]n[/] {no}"

    def compose(self) -> ComposeResult:
        with Vertical():
            yield Label(self._question, id="question", markup=False)
            yield Label(self._detail, id="detail", markup=False)
            yield Label(self._keys)
