"""Step 2: a model on this box, one from the catalog, or one that the owner names."""

import threading
import time
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, Label

from homeserve.config import paths
from homeserve.hardware import read_machine
from homeserve.models.locate import fetch_model, resolve
from homeserve.models.reference import HubReference
from homeserve.setup.offers import ModelOffer, default_offer, list_offers
from homeserve.threads import in_thread
from homeserve.tui.text import Column, row
from homeserve.tui.widgets import Confirm
from homeserve.tui.wizard.step import WizardStep, plain
from homeserve.tui.wizard.widgets import Item, Menu, Prose
from homeserve.tuning.capacity import BoxCapacity
from homeserve.values.errors import HomeserveError
from homeserve.values.text import format_bytes, format_forecast

_HEADINGS = {"here": "On this box", "catalog": "To download", "starter": "Something else"}
_ROOMS = {"ample": ("✓", "good"), "tight": ("~", "warn"), "none": ("✗", "bad"), "unknown": (" ", "muted")}
_OTHER = ModelOffer(
    "", "A path or a hub reference…", "starter", "Any GGUF file, on this box or on Hugging Face."
)


class AskForModel(ModalScreen[str]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss('')")]

    def __init__(self, typed: str) -> None:
        super().__init__()
        self._typed = typed

    def compose(self) -> ComposeResult:
        with Vertical():
            yield Label(
                "[b]Which model?[/]\n[$role-muted]A .gguf file, an Ollama name, or a Hugging Face link[/]"
            )
            yield Input(self._typed, placeholder="~/models/model.gguf", select_on_focus=False)
            yield Label("[b $primary]⏎[/] use it    [b $primary]esc[/] back")

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value.strip().strip("'\""))


class ModelStep(WizardStep):
    NAME = "Model"
    INTRO = (
        "One model answers everyone. A larger one answers better, but more slowly, and leaves less room for "
        "conversations."
    )

    _typed = ""

    def body(self) -> ComposeResult:
        self._menu: Menu[ModelOffer] = Menu(scrolls=True)
        yield self._menu

    def on_mount(self) -> None:
        self._menu.fill([Item(_OTHER, partial(_line, _OTHER))])
        self.start("Looking for models on this box", self._look)

    async def _look(self) -> None:
        settings, named = self.setup.settings, self.setup.names_a_model
        machine = await in_thread(read_machine)
        offers = await in_thread(lambda: list_offers(settings, machine, named))
        rows: list[Item[ModelOffer] | Text] = []
        for place, heading in _HEADINGS.items():
            if group := [offer for offer in (_OTHER, *offers) if offer.place == place]:
                rows += [
                    Text(),
                    Text(heading, "bold"),
                    *(Item(offer, partial(_line, offer)) for offer in group),
                ]
        self._menu.fill(rows[1:], default_offer(offers, settings, named))
        self.on_menu_moved()

    def on_menu_moved(self) -> None:
        offer = self._menu.value
        source = [plain(offer.reference, "muted")] if offer.place == "catalog" else []
        self.query_one("#message", Prose).show(plain(offer.about), *source)

    def action_next(self) -> None:
        self.start("Reading the model", self._take)

    async def _take(self) -> None:
        reference = self._menu.value.reference
        if not reference:
            reference = self._typed = await self.app.push_screen_wait(AskForModel(self._typed))
        if not reference:
            return
        box = await in_thread(lambda: self.setup.read_box(reference))
        if box.model.path is None:
            if not await self.app.push_screen_wait(_ask_to_download(box)):
                return
            await self._download(reference)
            box = await in_thread(lambda: self.setup.read_box(reference))
        self.setup.use_box(box)
        await in_thread(self.setup.read_history)
        super().action_next()

    async def _download(self, reference: str) -> None:
        stopped = threading.Event()
        first: tuple[float, int] | None = None

        def progress(label: str, done_bytes: int, total_bytes: int) -> None:
            nonlocal first
            if stopped.is_set():
                raise HomeserveError("The download was cancelled.")
            if not total_bytes:
                self.report(label)
                return
            began_s, resumed_bytes = first = first or (time.monotonic(), done_bytes)
            note = f"{format_bytes(done_bytes)} of {format_bytes(total_bytes)}"
            if done_bytes > resumed_bytes:
                left_s = (
                    (time.monotonic() - began_s) * (total_bytes - done_bytes) / (done_bytes - resumed_bytes)
                )
                note += f" · {format_forecast(left_s)} left"
            self.report(label, done_bytes / total_bytes, note)

        self.say("If you cancel, a later download carries on from where this one stopped.")
        try:
            await in_thread(lambda: fetch_model(reference, progress))
        finally:
            stopped.set()


def _ask_to_download(box: BoxCapacity) -> Confirm:
    detail = f"It is {format_bytes(box.model.file_bytes)}."
    if isinstance(resolve(box.settings.model), HubReference):
        detail += f" It goes to {paths.models_dir()}."
    if not box.planner.plan(box.settings).fits:
        detail += "\n\nIt does not fit in the memory that is free now, even for one person."
    return Confirm(plain(f"Download {box.model.name}?").plain, detail, "download", "choose another")


def _line(offer: ModelOffer, width: int) -> Text:
    mark, role = _ROOMS[offer.room]
    columns = (Column("", min(44, width - 39)), Column("", 9, "right"), Column("", 28))
    size = format_bytes(offer.file_bytes) if offer.file_bytes else ""
    return row(columns, plain(offer.name), Text(size, "muted"), Text(f"  {mark} {offer.fit}", role))
