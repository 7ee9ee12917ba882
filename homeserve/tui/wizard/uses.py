"""The wizard's Uses step: tick what the box is for, and pick the profile to aim for."""

from typing import ClassVar, Literal

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from homeserve.config.load import load_profile
from homeserve.config.settings import ProfileName, Use
from homeserve.setup.uses import USES, embedders
from homeserve.tui.wizard.step import WizardStep
from homeserve.tui.wizard.widgets import Item, Menu, tickable
from homeserve.values.text import format_bytes

Choice = ProfileName | Use | Literal["recorded"]

_AIMS: dict[ProfileName, str] = {
    "household": "Several people at once, none kept waiting",
    "solo": "The fastest reply, for one person",
    "throughput": "The most work done in total",
    "cautious": "The most memory left for other programs",
}
_NOTES: dict[Use, str] = {
    "voice": "Voice goes ahead of everything else: someone is standing there, waiting.",
    "chat": "homeserve has a chat page of its own, which needs no app.",
    "photos": "This needs a model that can see, and adds its projector: a download, and a gigabyte or two.",
    "code": "Coding agents need long conversations: 32k tokens, if that fits.",
}
_NAME_WIDTH = 12


class UsesStep(WizardStep):
    NAME = "Uses"
    INTRO = "Space ticks a line. Your answers decide what is fetched, and what is measured."
    TERMS = ("model", "embedder", "projector", "token", "slot", "context", "replay")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "tick", "Tick"),
        Binding("right,l", "embedder(1)", "Embedder", key_display="←→"),
        Binding("left,h", "embedder(-1)", show=False),
    ]

    def body(self) -> ComposeResult:
        self._menu: Menu[Choice] = Menu(scrolls=True)
        yield self._menu

    def on_mount(self) -> None:
        self.setup.set_uses(self.setup.uses or self.setup.present_uses)
        self._fill("voice")

    @property
    def _ticked(self) -> frozenset[Use]:
        return self.setup.uses or frozenset()

    def allows(self, action: str) -> bool:
        if action == "embedder":
            adding = "documents" in self._ticked and not self.setup.present_embedder
            return adding and self._menu.value == "documents"
        return True

    def action_tick(self) -> None:
        setup, choice = self.setup, self._menu.value
        with self.showing_errors():
            if choice == "recorded":
                setup.plays_recorded = not setup.plays_recorded
                setup.forget_measurements()
            elif choice in USES:
                setup.set_uses(self._ticked ^ {choice})
            else:
                setup.change({"profile": choice})
            self._fill(choice)

    def action_embedder(self, by: int) -> None:
        names = [model.name for model in embedders()]
        self.setup.embedder = names[(names.index(self.setup.embedder) + by) % len(names)]
        with self.showing_errors():
            self.setup.set_uses(self._ticked)
            self.on_menu_moved()

    def action_next(self) -> None:
        # Enter on a profile's line also selects it.
        if self._menu.value in _AIMS:
            self.action_tick()
        super().action_next()

    def _fill(self, at: Choice) -> None:
        setup = self.setup
        rows: list[Item[Choice] | Text] = [Text("What is this box for?", "bold")]
        for use, facts in USES.items():
            rows.append(tickable(use, "[✓]", use in self._ticked, use, facts.about, _NAME_WIDTH))
        if setup.recorded:
            words = "Replay this household's own busiest stretch"
            rows.append(tickable("recorded", "[✓]", setup.plays_recorded, "recorded", words, _NAME_WIDTH))
        rows += [Text(), Text("What matters most?", "bold")]
        for profile, aim in _AIMS.items():
            rows.append(
                tickable(profile, "(●)", profile == setup.settings.profile, profile, aim, _NAME_WIDTH)
            )
        self._menu.fill(rows, at)
        self.on_menu_moved()

    def on_menu_moved(self) -> None:
        choice, overlap = self._menu.value, self.setup.overlap
        self.refresh_bindings()
        if choice == "documents":
            self.say(self._about_documents())
        elif choice in USES:
            self.say(_NOTES[choice])
        elif overlap:
            self.say(" ".join(overlap.sentences()), "warn" if overlap.rarely_overlap else "muted")
        else:
            self.say(load_profile(choice).summary)

    def _about_documents(self) -> str:
        if name := self.setup.present_embedder:
            return f"Your embedder, {name}, stays either way: apps may have indexed their documents with it."
        model = next(model for model in embedders() if model.name == self.setup.embedder)
        size = format_bytes(model.file_bytes)
        return f"For searching, this adds an embedder: {model.name}, {size}. {model.about}"
