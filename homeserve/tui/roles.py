"""The named styles that text is written in.

Text never names a colour. It names a role, such as "muted" or "voice", which a screen resolves through its
theme and a plain command through the terminal's own palette. Plain commands import this, so it must not
import Textual, which is slow to load.
"""

from functools import cache
from typing import Literal, NamedTuple

from rich.console import Console
from rich.theme import Theme

Shade = Literal["dark", "light"]


class RoleStyles(NamedTuple):
    dark: str
    light: str
    terminal: str
    """The style for plain commands, where the terminal's background is unknown."""


COLOURS = {
    "muted": RoleStyles("#8a93a6", "#626b7d", "dim"),
    "faint": RoleStyles("#414a5e", "#c2c7d1", "dim"),
    "accent": RoleStyles("#6cb6ff", "#0b62c4", "blue"),
    "good": RoleStyles("#7ed492", "#1a7a3a", "green"),
    "warn": RoleStyles("#f0c05a", "#946200", "yellow"),
    "bad": RoleStyles("#ff7b84", "#c4232f", "red"),
    "voice": RoleStyles("#ff9e64", "#bd4b00", "yellow"),
    "chat": RoleStyles("#6cb6ff", "#0b62c4", "blue"),
    "code": RoleStyles("#5fd7c3", "#00776b", "cyan"),
    "document": RoleStyles("#c8a2ff", "#7a3fd1", "magenta"),
    "background": RoleStyles("#a3b18a", "#5d6b3f", "green"),
    "cached": RoleStyles("#3d6591", "#93b9e6", "cyan"),
}
_STYLES = {**COLOURS, "selected": RoleStyles("on #2c3850", "on #d9e6f7", "reverse")}


@cache
def screen_console(shade: Shade) -> Console:
    """Return a console that only renders text for a screen, with the roles' dark or light colours."""
    return _console(shade)


def terminal_console() -> Console:
    """Return a console that prints to standard output, with the roles in the terminal's own colours."""
    return _console("terminal")


def _console(look: str) -> Console:
    theme = Theme({role: getattr(looks, look) for role, looks in _STYLES.items()})
    return Console(theme=theme, highlight=False, markup=False, emoji=False)
