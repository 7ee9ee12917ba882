"""The wizard's building blocks: wrapping text, a scrolling page, a menu, and two dialogs."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.geometry import Size
from textual.message import Message
from textual.screen import ModalScreen
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Footer, Input, Label

from homeserve.tui.roles import Shade, screen_console
from homeserve.tui.text import fit
from homeserve.tui.widgets import Lines
from homeserve.values.errors import HomeserveError
from homeserve.values.text import inert

Value = TypeVar("Value")
Parts = Callable[[int], Iterable[RenderableType]]
"""A function that is given a width, and returns what to show."""

_MARKS = {"good": "✓ ", "warn": "! ", "bad": "✗ "}
Parsed = TypeVar("Parsed")


def plain(text: str, role: str = "") -> Text:
    """Make untrusted text, as from a file, a model or an error, safe to show on a terminal."""
    return Text("\n".join(map(inert, text.splitlines())), role)


def marked(text: str, role: str) -> Text:
    return plain(_MARKS.get(role, "") + text, role)


class Page(VerticalScroll, can_focus=False):
    """A scrolling area that never takes the focus, so that the menu keeps it. The screen scrolls it."""

    def on_mount(self) -> None:
        self.watch(self, "show_vertical_scrollbar", self.screen.refresh_bindings, init=False)


class Prose(Widget):
    """A widget that shows Rich renderables in the current theme, and is as tall as they are."""

    DEFAULT_CSS = "Prose { height: auto; }"
    ALLOW_SELECT = False

    def __init__(self, *parts: RenderableType, id: str | None = None) -> None:
        super().__init__(id=id)
        self._parts: Parts = lambda width: parts
        self._drawn: dict[tuple[int, Shade], list[Strip]] = {}

    def show(self, *parts: RenderableType) -> None:
        self.draw(lambda width: parts)

    def draw(self, parts: Parts) -> None:
        self._parts, self._drawn = parts, {}
        self.refresh(layout=True)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self._strips(width))

    def render_line(self, y: int) -> Strip:
        width, base = self.size.width, self.rich_style
        strips = self._strips(width)
        return strips[y].apply_style(base) if y < len(strips) else Strip.blank(width, base)

    def _strips(self, width: int) -> list[Strip]:
        shade: Shade = "dark" if self.app.current_theme.dark else "light"
        if (width, shade) not in self._drawn:
            console = screen_console(shade)
            lines = console.render_lines(Group(*self._parts(width)), console.options.update_width(width))
            self._drawn[width, shade] = [Strip(line, width) for line in lines]
        return self._drawn[width, shade]


@dataclass(frozen=True, slots=True)
class Item(Generic[Value]):
    value: Value
    draw: Callable[[int], Text]
    """A function that draws the item's line at a given width."""


def labelled(value: Value, name: str, words: str = "", name_width: int = 0) -> Item[Value]:
    return Item(value, lambda width: Text.assemble(f"{name:<{name_width}}", (words, "muted")))


def tickable(value: Value, box: str, on: bool, name: str, words: str, name_width: int) -> Item[Value]:
    """Make a menu item with a checkbox or a radio button. `box` is "[✓]" or "(●)"."""
    left, mark, right = tuple(box)
    drawn = Text.assemble((left, "muted"), (mark if on else " ", "accent"), (right, "muted"))
    line = Text.assemble(drawn, f" {name:<{name_width}}", (words, "" if on else "muted"))
    return Item(value, lambda width: line)


class Menu(Lines, Generic[Value], can_focus=True):
    """A list of items with a cursor, which skips plain lines such as headings."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "move(1)", "Move", key_display="↑↓"),
        Binding("up,k", "move(-1)", show=False),
        Binding("home", "jump(0)", show=False),
        Binding("end", "jump(-1)", show=False),
    ]

    class Moved(Message):
        """Posted when the cursor has moved."""

    def __init__(self, scrolls: bool = False) -> None:
        """Make an empty menu. If it `scrolls`, it takes the height that is left; else it is shown whole."""
        super().__init__()
        self._scrolls = scrolls
        self._rows: Sequence[Item[Value] | Text] = ()
        self._items: list[Item[Value]] = []
        self._cursor = 0

    @property
    def value(self) -> Value:
        return self._items[self._cursor].value

    def fill(self, rows: Sequence[Item[Value] | Text], at: Value | None = None) -> None:
        """Replace the rows. The cursor moves to the item `at`, or else stays where it is."""
        self._rows, self._items = rows, [row for row in rows if isinstance(row, Item)]
        values = [item.value for item in self._items]
        self._cursor = values.index(at) if at in values else min(self._cursor, len(values) - 1)
        self.styles.max_height = len(rows)
        if not self._scrolls:
            self.styles.height = len(rows)
        self.show(self._draw)

    def action_move(self, by: int) -> None:
        self.action_jump(self._cursor + by)

    def action_jump(self, to: int) -> None:
        if self._items:
            self._cursor = to % len(self._items)
            self.show(self._draw)
            self.post_message(self.Moved())

    def _draw(self, width: int, height: int) -> list[Text]:
        lines, at = [], 0
        for row in self._rows:
            if isinstance(row, Text):
                lines.append(row)
            elif row is self._items[self._cursor]:
                at = len(lines)
                lines.append(
                    Text.assemble(("▌ ", "accent"), fit(row.draw(width - 2), width - 2), style="selected")
                )
            else:
                lines.append(Text.assemble("  ", fit(row.draw(width - 2), width - 2)))
        top = max(0, min(at - height // 2, len(lines) - height))
        shown = lines[top : top + height]
        if height > 4 and top:
            shown[0] = Text("  ↑ more", "muted")
        if height > 4 and top + height < len(lines):
            shown[-1] = Text("  ↓ more", "muted")
        return shown


class TextDialog(ModalScreen[None]):
    """A dialog with a page of text to read and scroll."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,enter,q,question_mark", "dismiss", "Back"),
        Binding("pagedown,space", "scroll(15)", "More", key_display="PgDn"),
        Binding("pageup", "scroll(-15)", show=False),
        Binding("down,j", "scroll(1)", show=False),
        Binding("up,k", "scroll(-1)", show=False),
    ]

    def __init__(self, title: str, *parts: RenderableType) -> None:
        super().__init__()
        self._heading, self._parts = [plain(title, "bold"), Text()] if title else [], parts

    def compose(self) -> ComposeResult:
        with Page():
            yield Prose(*self._heading, *self._parts)
        yield Footer(compact=True)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "scroll" or any(page.show_vertical_scrollbar for page in self.query(Page))

    def action_scroll(self, lines: int) -> None:
        self.query_one(Page).scroll_relative(y=lines, animate=False)


class AskForText(ModalScreen[Parsed | None], Generic[Parsed]):
    """A dialog that asks for a line of text and returns `take(text)`. If that raises, it stays open."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss(None)")]

    def __init__(
        self, question: str, hint: str, example: str, typed: str, take: Callable[[str], Awaitable[Parsed]]
    ) -> None:
        super().__init__()
        self._question, self._hint, self._take = question, hint, take
        self._input = Input(typed, placeholder=example, select_on_focus=False)
        self._verdict = Prose(id="refusal")

    def compose(self) -> ComposeResult:
        with Vertical():
            yield Prose(Text(self._question, "bold"), Text(self._hint, "muted"))
            yield self._input
            yield self._verdict
            yield Label("[b $primary]⏎[/] use it    [b $primary]esc[/] back")

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.run_worker(self._try(event.value.strip().strip("'\"")), exclusive=True)

    async def _try(self, text: str) -> None:
        self._verdict.show(Text("Checking…", "muted"))
        try:
            self.dismiss(await self._take(text))
        except HomeserveError as error:
            self._verdict.show(marked(str(error), "bad"))
