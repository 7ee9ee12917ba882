"""Step 3: what to aim for, and what the box will be used for."""

from functools import partial
from typing import ClassVar, Literal

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from homeserve.config.profiles import load_profile
from homeserve.config.settings import ProfileName
from homeserve.tui.wizard.step import WizardStep
from homeserve.tui.wizard.widgets import Item, Menu
from homeserve.values.jobs import RequestClass

Choice = ProfileName | RequestClass | Literal["recorded"]

_AIMS: dict[ProfileName, str] = {
    "household": "Several people at once, none kept waiting",
    "solo": "The fastest reply, for one person",
    "throughput": "The most work done in total",
    "cautious": "The most memory left for other programs",
}
_USES: dict[RequestClass, tuple[str, str]] = {
    "voice": (
        "Spoken commands, as from Home Assistant",
        "Voice goes first: someone is standing there, waiting.",
    ),
    "chat": ("Conversations, as in Open WebUI", "A chat should start soon, and then outpace its reader."),
    "code": ("Help in an editor", "Longer prompts, and a little more patience."),
    "document": (
        "Long texts, as from Paperless",
        "A long text is read in pieces, between everyone else's words.",
    ),
    "background": (
        "Tagging and titles, as from Karakeep",
        "These go last, so give such apps a long timeout (Karakeep: INFERENCE_JOB_TIMEOUT_SEC).",
    ),
}


class HouseholdStep(WizardStep):
    NAME = "Household"
    INTRO = "Your answers decide what the replay plays, and how it picks a winner."
    BINDINGS: ClassVar[list[BindingType]] = [Binding("space", "tick", "Select")]

    def body(self) -> ComposeResult:
        self._menu: Menu[Choice] = Menu(scrolls=True)
        yield self._menu

    def on_mount(self) -> None:
        self._fill(self.setup.settings.profile)

    def action_tick(self) -> None:
        setup, choice = self.setup, self._menu.value
        with self.refusing():
            if choice == "recorded":
                setup.set_uses(setup.uses, not setup.plays_recorded)
            elif choice in _USES:
                setup.set_uses(setup.uses ^ {choice}, setup.plays_recorded)
            else:
                setup.change({"profile": choice})
            self._fill(choice)

    def action_next(self) -> None:
        # Whoever moves to an objective and presses Enter means that one.
        if self._menu.value in _AIMS:
            self.action_tick()
        super().action_next()

    def _fill(self, at: Choice) -> None:
        setup = self.setup
        rows: list[Item[Choice] | Text] = [Text("What matters most?", "bold")]
        for profile, aim in _AIMS.items():
            rows.append(_item(profile, "●○"[profile != setup.settings.profile], aim))
        rows += [Text(), Text("What will it be used for?", "bold")]
        rows += [_item(use, "✓·"[use not in setup.uses], words) for use, (words, _) in _USES.items()]
        if setup.recorded:
            words = "Replay this household's own busiest stretch instead"
            rows.append(_item("recorded", "✓·"[not setup.plays_recorded], words))
        self._menu.fill(rows, at)
        self.on_menu_moved()

    def on_menu_moved(self) -> None:
        choice, habits = self._menu.value, self.setup.habits
        if choice in _USES:
            self.say(_USES[choice][1])
        elif habits:
            self.say(" ".join(habits.sentences()), "warn" if habits.rarely_overlap else "muted")
        else:
            self.say(load_profile(choice).summary)


def _item(choice: Choice, mark: str, words: str) -> Item[Choice]:
    return Item(choice, partial(_line, choice, mark, words))


def _line(name: str, mark: str, words: str, width: int) -> Text:
    on = mark in "●✓"
    left, right = "()" if mark in "●○" else "[]"
    box = Text.assemble((left, "muted"), (mark if on else " ", "accent"), (right, "muted"))
    return Text.assemble(box, f" {name:<12}", (words, "" if on else "muted"))
