"""Step 7: preview the config, save it, and offer what comes next."""

import shlex
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message

from homeserve.config.write import Draft
from homeserve.setup.next_steps import NextStep, next_steps
from homeserve.threads import in_thread
from homeserve.tui.widgets import Confirm
from homeserve.tui.wizard.step import Page, WizardStep, plain
from homeserve.tui.wizard.widgets import Item, Menu, Prose

_DIFF_ROLES = {"+": "good", "-": "bad", "@": "faint"}
_FINISH = NextStep("Finish", "The commands for later are printed as you leave.", ())


class SaveStep(WizardStep):
    NAME = "Save"
    INTRO = (
        "This is your config: plain text, yours to edit. Running setup again keeps your edits and comments."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "next", "Save"),
        Binding("d", "flip", "Changes / whole file"),
    ]

    class Saved(Message):
        def __init__(self, backup: Path | None) -> None:
            super().__init__()
            self.backup = backup

    _draft: Draft | None = None
    _whole = False

    def body(self) -> ComposeResult:
        yield Prose(id="file")
        with Page():
            yield Prose(id="preview")

    def on_mount(self) -> None:
        self.say(*self._standing())
        self._preview()

    def _standing(self) -> tuple[str, str]:
        chosen = self.setup.chosen
        assert chosen is not None
        if not chosen.proven:
            return f"{chosen.limits}, unproven: the worst case has not passed.", "warn"
        if chosen.keeps_up is False:
            return f"{chosen.limits}, proven to fit, but slower than the targets.", "warn"
        return f"{chosen.limits}, proven.", "good"

    def _preview(self) -> None:
        with self.refusing():
            draft = self._draft = self.setup.draft()
            if draft.previous_text is None:
                note, lines = "a new file", _yaml_lines(draft.text)
            elif self._whole or not draft.diff:
                note, lines = "the whole file" if draft.diff else "nothing changes", _yaml_lines(draft.text)
            else:
                note, lines = "changes; the old file is kept as a backup", _diff_lines(draft.diff)
            self.query_one("#file", Prose).show(
                Text.assemble(plain(str(draft.path), "bold"), (f"  {note}", "muted"))
            )
            self.query_one("#preview", Prose).show(*lines)
        self.refresh_bindings()

    def allows(self, action: str) -> bool:
        return action != "flip" or bool(self._draft and self._draft.previous_text and self._draft.diff)

    def action_flip(self) -> None:
        self._whole = not self._whole
        self._preview()

    def action_next(self) -> None:
        with self.refusing():
            if self._draft:
                self.post_message(self.Saved(self._draft.save()))
                return
        self._preview()  # of the file as it is now, in case someone changed it meanwhile


def _yaml_lines(text: str) -> Iterator[Text]:
    for line in map(plain, text.splitlines()):
        line.highlight_regex(r"^\s*[\w-]+(?=:)", "accent")
        line.highlight_regex(r"(^|\s)#.*", "muted")
        yield line


def _diff_lines(diff: str) -> Iterator[Text]:
    for line in diff.splitlines()[2:]:
        yield plain("⋯" if line.startswith("@") else line, _DIFF_ROLES.get(line[:1], "muted"))


class DoneStep(WizardStep):
    """The app ends with the command that the owner picked, since it needs the terminal to itself."""

    NAME = "Save"
    INTRO = "Saved. What next?"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "next", "Do it")]

    def body(self) -> ComposeResult:
        self._menu: Menu[NextStep] = Menu()
        yield self._menu
        with Page():
            yield Prose(id="detail")

    def on_mount(self) -> None:
        self._fill([])
        self.start("Looking for the service", self._look)

    async def _look(self) -> None:
        self._fill(await in_thread(lambda: next_steps(self.setup)))

    def _fill(self, steps: list[NextStep]) -> None:
        steps = [*steps, _FINISH]
        self._menu.fill([Item(step, partial(_title, step)) for step in steps], steps[0])
        self.on_menu_moved()

    def allows(self, action: str) -> bool:
        return action != "back"

    def on_menu_moved(self) -> None:
        step, detail = self._menu.value, self.query_one("#detail", Prose)
        self.workers.cancel_group(self, "output")
        if step.only_prints:
            detail.show(plain(f"$ {step.detail}", "muted"), Text("Enter shows what to type into the app."))
        else:
            detail.show(plain(step.detail))

    def action_next(self) -> None:
        step = self._menu.value
        if step.only_prints:
            self.run_worker(self._show_output(step), group="output", exclusive=True)
        elif step.installs:
            question = Confirm(f"{step.title}?", shlex.join(step.command), "run this", "not now")
            self.app.push_screen(question, lambda sure: self.app.exit(step.command) if sure else None)
        else:
            self.app.exit(step.command)

    async def _show_output(self, step: NextStep) -> None:
        detail, heading = self.query_one("#detail", Prose), plain(f"$ {step.detail}", "muted")
        detail.show(heading)
        run = partial(
            subprocess.run, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        done = await in_thread(lambda: run(step.command))
        detail.show(heading, plain(done.stderr, "bad") if done.returncode else plain(done.stdout))


def _title(step: NextStep, width: int) -> Text:
    return Text(step.title)
