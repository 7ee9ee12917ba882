"""The wizard: its steps in order, and the ways out."""

import asyncio
import signal
from pathlib import Path
from typing import ClassVar

from textual.binding import Binding, BindingType

from homeserve.setup.decisions import Setup
from homeserve.tui.roles import Shade
from homeserve.tui.theme import ThemedApp
from homeserve.tui.widgets import Confirm
from homeserve.tui.wizard.choose import ChooseStep
from homeserve.tui.wizard.hardware_step import BoxStep
from homeserve.tui.wizard.household import HouseholdStep
from homeserve.tui.wizard.memory import MemoryStep
from homeserve.tui.wizard.model import ModelStep
from homeserve.tui.wizard.replay import ReplayStep
from homeserve.tui.wizard.save import DoneStep, SaveStep
from homeserve.tui.wizard.step import TALL_LINES, WizardStep

STEPS: tuple[type[WizardStep], ...] = (
    BoxStep,
    ModelStep,
    HouseholdStep,
    MemoryStep,
    ReplayStep,
    ChooseStep,
    SaveStep,
)


class WizardApp(ThemedApp[tuple[str, ...]]):
    """Ends with the command to run next, if the owner picked one."""

    TITLE = "homeserve setup"
    CSS_PATH = "wizard.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q", "leave", "Quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]

    def __init__(self, setup: Setup, shade: Shade = "dark") -> None:
        super().__init__(shade)
        self.HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (112, "-wide")]
        self.VERTICAL_BREAKPOINTS = [(0, "-short"), (TALL_LINES, "-tall")]
        self.setup = setup
        self.saved = False
        self.backup: Path | None = None

    def on_mount(self) -> None:
        if not self.is_headless:
            for number in (signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, self.exit, None, 128 + number)
        self.push_screen(STEPS[0](self.setup))

    def on_wizard_step_left(self, left: WizardStep.Left) -> None:
        if left.step is self.screen:  # a key that was pressed twice moves once
            self.switch_screen(STEPS[left.step.position + left.by](self.setup))

    def on_save_step_saved(self, saved: SaveStep.Saved) -> None:
        if not self.saved:
            self.saved, self.backup = True, saved.backup
            self.switch_screen(DoneStep(self.setup))

    def action_leave(self) -> None:
        """Asks first if minutes of measuring would be lost."""
        tuning = self.setup.tuning
        if self.saved or not (tuning and (tuning.result.levels or tuning.result.worst_cases)):
            self.exit()
            return
        question = Confirm(
            "Quit without saving?",
            "The measurements will be lost. Your config stays as it is.",
            "quit",
            "stay",
        )
        self.push_screen(question, lambda sure: self.exit() if sure else None)
