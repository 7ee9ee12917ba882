"""Small pieces of text that screens and plain commands are built from. Styles are the theme's roles."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from rich.cells import cell_len
from rich.text import Text


class Column(NamedTuple):
    title: str
    width: int
    align: Literal["left", "right"] = "left"


def count(number: float) -> str:
    """At most five characters: 9,999 then 12.3k, 456k and 7.8M."""
    if number < 9_999.5:
        return f"{number:,.0f}"
    scaled, suffix = (number / 1e3, "k") if number < 999_500 else (number / 1e6, "M")
    return f"{scaled:.1f}{suffix}" if scaled < 99.95 else f"{scaled:.0f}{suffix}"


def meter(parts: Sequence[tuple[float, str]], total: float, width: int) -> Text:
    """A bar of `width` cells from (amount, role) parts. Even a tiny part gets a cell, room allowing."""
    bar = Text()
    reached = 0.0
    for amount, role in parts:
        reached += amount
        if amount > 0 and total > 0:
            edge = min(width, max(round(width * reached / total), len(bar) + 1))
            bar.append("━" * (edge - len(bar)), role)
    return bar.append("─" * (width - len(bar)), "faint")


def fit(text: Text | str, width: int, align: Literal["left", "right"] = "left") -> Text:
    """A copy that is exactly `width` cells wide, padded or cut with an ellipsis."""
    fitted = Text.assemble(text)
    spare = width - cell_len(fitted.plain)
    if width <= 0:
        return Text()
    if spare < 0:
        fitted.truncate(width, overflow="ellipsis", pad=True)
    elif align == "left":
        fitted.pad_right(spare)
    else:
        fitted.pad_left(spare)
    return fitted


def fit_owner(label: str, width: int) -> Text:
    """In `app/person` the app's name gives way first, since it is the person who tells two rows apart."""
    app, slash, person = label.partition("/")
    if slash and cell_len(label) > width:
        label = f"{fit(app, max(1, width - 1 - cell_len(person))).plain}/{person}"
    return fit(label, width)


def row(columns: Sequence[Column], *cells: Text | str) -> Text:
    """One line of a table. Cells may be left off the end, and columns of no width are left out."""
    pairs = zip(columns, cells, strict=False)
    return Text(" ").join(fit(cell, column.width, column.align) for column, cell in pairs if column.width > 0)


def heading_row(columns: Sequence[Column]) -> Text:
    return row(columns, *(Text(column.title, "muted") for column in columns))


def spread_apart(left: Text, right: Text, width: int) -> Text:
    """`left` and `right` at the two ends of a line. If they collide, `left` is cut."""
    return Text.assemble(fit(left, width - right.cell_len - 1), " ", right)
