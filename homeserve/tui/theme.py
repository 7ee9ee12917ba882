"""The dark and the light theme. In CSS, the roles are `$role-voice` and so on."""

import os
import termios
from typing import ClassVar, TypeVar

from textual.app import App
from textual.binding import BindingType
from textual.theme import Theme

from homeserve.tui.roles import COLOURS, Shade

ResultT = TypeVar("ResultT")


def _theme(shade: Shade, foreground: str, background: str, surface: str, panel: str) -> Theme:
    colours = {role: getattr(looks, shade) for role, looks in COLOURS.items()}
    return Theme(
        name=f"homeserve-{shade}",
        dark=shade == "dark",
        primary=colours["accent"],
        secondary=colours["document"],
        accent=colours["voice"],
        success=colours["good"],
        warning=colours["warn"],
        error=colours["bad"],
        foreground=foreground,
        background=background,
        surface=surface,
        panel=panel,
        variables={
            "footer-key-foreground": colours["accent"],
            "footer-background": surface,
            **{f"role-{role}": colour for role, colour in colours.items()},
        },
    )


DARK = _theme("dark", foreground="#dde2ec", background="#14171f", surface="#1d222d", panel="#272e3d")
LIGHT = _theme("light", foreground="#222834", background="#fbfbfc", surface="#eceff4", panel="#dfe3ea")


def _give_the_terminal_a_size() -> None:
    """Set 80×24 if the terminal reports no size, as a serial console may. Textual would hang otherwise."""
    if os.isatty(1) and not all(termios.tcgetwinsize(1)):
        termios.tcsetwinsize(1, (24, 80))


class ThemedApp(App[ResultT]):
    """An app that has our two themes and no others. `action_toggle_shade` switches between them."""

    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [("ctrl+t", "toggle_shade", "Theme")]

    def __init__(self, shade: Shade = "dark") -> None:
        _give_the_terminal_a_size()
        super().__init__()
        self.register_theme(DARK)
        self.register_theme(LIGHT)
        self.theme = DARK.name if shade == "dark" else LIGHT.name

    def get_theme_variable_defaults(self) -> dict[str, str]:
        return {name: value for name, value in DARK.variables.items() if name.startswith("role-")}

    def action_toggle_shade(self) -> None:
        self.theme = LIGHT.name if self.current_theme.dark else DARK.name
