"""Every model together, as Rich renderables. Styles are the theme's roles."""

from collections.abc import Iterator, Mapping, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from homeserve.sizing.candidates import Candidate
from homeserve.sizing.combined import CombinedPlan, Stay
from homeserve.sizing.views import budget_lines
from homeserve.values.text import MISSING, format_bytes, format_tokens, inert

_STAYS: dict[Stay, tuple[str, str]] = {
    "resident": ("fits", "good"),
    "swapped": ("swaps in", "warn"),
    "too_large": ("too large", "bad"),
}


def _stay_text(stay: Stay) -> Text:
    return Text(*_STAYS[stay])


def _table(*headings: str) -> Table:
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="muted")
    for heading in headings:
        table.add_column(
            heading, justify="right" if heading in ("memory", "file") else "left", overflow="fold"
        )
    return table


def candidates_table(candidates: Sequence[Candidate]) -> Table:
    table = _table("name", "kind", "file", "from", "fit")
    for each in candidates:
        unknown = Text("only Ollama loads it", "bad") if each.problem else Text(MISSING, "muted")
        table.add_row(
            Text(inert(each.reference)),
            each.kind,
            format_bytes(each.file_bytes),
            each.source,
            _stay_text(each.stay) if each.stay else unknown,
        )
    return table


def models_table(combined: CombinedPlan, states: Mapping[str, str] | None = None) -> Table:
    """`states` is what a running daemon says of each."""
    table = _table("name", "kind", "limits", "memory", "on", "fit", *(["now"] if states else []))
    for model in combined.models:
        params = model.plan.params
        slots = f"{params.slots} × " if model.kind == "chat" else ""
        table.add_row(
            Text(inert(model.name), "" if model.entry else "bold"),
            model.kind if model.entry else "default",
            slots + format_tokens(params.context_tokens),
            format_bytes(model.plan.total_bytes),
            Text(inert(model.place)),
            _stay_text(combined.stay(model)),
            *([states.get(model.name, "not served")] if states else []),
        )
    return table


def combined_view(combined: CombinedPlan, width: int) -> Group:
    return Group(*_sections(combined, width))


def _sections(combined: CombinedPlan, width: int) -> Iterator[RenderableType]:
    yield Text.assemble(
        "\n", ("All models", "bold"), "  ", ("the figures above leave room for these", "muted")
    )
    yield models_table(combined)
    names = ", ".join(model.name for model in combined.fullest)
    yield Text.assemble("\n", ("The most at once", "bold"), "  ", (inert(names), "muted"))
    for budget in combined.budgets:
        yield from budget_lines(budget, width)
        yield Text()
    yield from (Text(inert(note), "warn") for note in combined.sharing_notes)
    if combined.fits:
        yield Text("Every model fits.", "good")
    elif combined.stay(combined.default) != "too_large":
        yield from (Text(inert(line), "bad") for line in str(combined.refusal()).splitlines())
