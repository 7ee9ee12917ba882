"""What opens over a step: a page to read, and a line to type."""

from collections.abc import Awaitable, Callable
from typing import ClassVar, Generic, TypeVar

from rich.console import RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Footer, Input, Label

from homeserve.tui.wizard.widgets import Page, Prose, marked, plain
from homeserve.values.errors import HomeserveError

Taken = TypeVar("Taken")


class Sheet(ModalScreen[None]):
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


class AskForText(ModalScreen[Taken | None], Generic[Taken]):
    """A dialog that asks for a line of text and returns `take(text)`. If that raises, it stays open."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss(None)")]

    def __init__(
        self, question: str, hint: str, example: str, typed: str, take: Callable[[str], Awaitable[Taken]]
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
