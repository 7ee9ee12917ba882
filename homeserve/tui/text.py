"""Text helpers for screens and plain commands: short numbers, bars, padding and table rows."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from rich.cells import cell_len
from rich.text import Text


class Column(NamedTuple):
    title: str
    width: int
    align: Literal["left", "right"] = "left"


def count(number: float) -> str:
    """Format a number in at most five characters: 9,999, 12.3k, 456k or 7.8M."""
    if number < 9_999.5:
        return f"{number:,.0f}"
    scaled, suffix = (number / 1e3, "k") if number < 999_500 else (number / 1e6, "M")
    return f"{scaled:.1f}{suffix}" if scaled < 99.95 else f"{scaled:.0f}{suffix}"


def meter(parts: Sequence[tuple[float, str]], total: float, width: int) -> Text:
    """Draw a stacked bar of `width` cells from (amount, role) parts. Even a tiny part gets a cell."""
    bar = Text()
    reached = 0.0
    for amount, role in parts:
        reached += amount
        if amount > 0 and total > 0:
            edge = min(width, max(round(width * reached / total), len(bar) + 1))
            bar.append("━" * (edge - len(bar)), role)
    return bar.append("─" * (width - len(bar)), "faint")


def fit(text: Text | str, width: int, align: Literal["left", "right"] = "left") -> Text:
    """Pad the text, or cut it with an ellipsis, to exactly `width` cells."""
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
    """Fit an `app/person` label in `width`. The app's name is cut first, as the person matters more."""
    app, slash, person = label.partition("/")
    if slash and cell_len(label) > width:
        label = f"{fit(app, max(1, width - 1 - cell_len(person))).plain}/{person}"
    return fit(label, width)


def row(columns: Sequence[Column], *cells: Text | str) -> Text:
    """Draw one line of a table. Trailing cells may be omitted, and columns of no width are skipped."""
    pairs = zip(columns, cells, strict=False)
    return Text(" ").join(fit(cell, column.width, column.align) for column, cell in pairs if column.width > 0)


def heading_row(columns: Sequence[Column]) -> Text:
    return row(columns, *(Text(column.title, "muted") for column in columns))


def spread_apart(left: Text, right: Text, width: int) -> Text:
    """Put `left` and `right` at the two ends of a line, cutting `left` if they do not both fit."""
    return Text.assemble(fit(left, width - right.cell_len - 1), " ", right)
