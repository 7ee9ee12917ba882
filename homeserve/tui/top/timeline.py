"""The dashboard's timeline, which shows the request that held each slot over recent steps.

A GPU takes a hundred steps a second and a CPU two, so one column a step suits neither. Consecutive steps with
the same batch form one stretch, drawn as wide as the square root of their number. Every join and every leave
is then visible at any speed.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from rich.text import Text

from homeserve.status import DaemonStatus
from homeserve.tui.text import fit
from homeserve.values.jobs import RequestClass
from homeserve.values.text import counted, inert

KEPT_STRETCHES = 400
LEGEND = "● joins  ▒ reads  ╌ waits  ━ writes"
_MARKS = {"prefill": "▒", "decode": "━", "waiting": "╌"}


class Occupant(NamedTuple):
    request_id: str
    request_class: RequestClass
    phase: str


@dataclass(slots=True)
class Stretch:
    occupants: dict[int, Occupant]
    steps: int = 1

    @property
    def columns(self) -> int:
        return math.ceil(math.sqrt(self.steps))


class Timeline:
    """Collects the engine's steps from successive readings, and draws a track for each slot."""

    def __init__(self) -> None:
        self._stretches: deque[Stretch] = deque(maxlen=KEPT_STRETCHES)
        self._owners: dict[str, str] = {}
        self._last_number = -1
        self._holders: dict[int | None, str] = {}

    def add(self, status: DaemonStatus) -> None:
        if status.steps and status.steps[-1].number < self._last_number:  # A new daemon counts afresh.
            self._last_number = -1
        for step in status.steps:
            if step.number <= self._last_number:
                continue
            self._last_number = step.number
            occupants = {w.slot: Occupant(w.request_id, w.request_class, w.phase) for w in step.work}
            if self._stretches and self._stretches[-1].occupants == occupants:
                self._stretches[-1].steps += 1
            else:
                self._stretches.append(Stretch(occupants))
        if not status.running and self._stretches and self._stretches[-1].occupants:
            self._stretches.append(Stretch({}, steps=4))  # An idle engine takes no steps: show that all left.
        self._holders = {view.slot: view.id for view in status.own_requests}
        self._owners |= {view.id: inert(view.owner) for view in status.requests}
        if len(self._owners) > 4 * KEPT_STRETCHES:
            drawn = {o.request_id for stretch in self._stretches for o in stretch.occupants.values()}
            self._owners = {id: owner for id, owner in self._owners.items() if id in drawn}

    def draw(self, slots: int, width: int, height: int) -> list[Text]:
        if not self._stretches:
            return [fit(Text("Requests will appear here as they join and leave the batch.", "muted"), width)]
        digits = len(str(slots))
        track_width = max(1, width - digits - 1)
        # One column more than fits, to tell a request that joins at the left edge from one already there.
        columns: list[Stretch] = []
        for stretch in reversed(self._stretches):
            columns += [stretch] * min(stretch.columns, track_width + 1 - len(columns))
        columns.reverse()
        return [
            Text.assemble(
                (f"{slot + 1:>{digits}} ", "muted"),
                self._draw_track(self._cells_of(slot, columns), track_width),
            )
            for slot in range(min(slots, height))
        ]

    def _cells_of(self, slot: int, columns: list[Stretch]) -> list[Occupant | None]:
        """Return who held the slot in each column. A request that skipped steps is shown as waiting."""
        cells = [stretch.occupants.get(slot) for stretch in columns]
        worked = [(index, cell) for index, cell in enumerate(cells) if cell]
        following = [(index, cell.request_id) for index, cell in worked[1:]]
        following.append((len(cells), self._holders.get(slot, "")))
        for (start, cell), (end, next_id) in zip(worked, following, strict=False):
            if next_id == cell.request_id:
                cells[start + 1 : end] = [cell._replace(phase="waiting")] * (end - start - 1)
        return cells

    def _draw_track(self, cells: list[Occupant | None], width: int) -> Text:
        holder = cells.pop(0) if len(cells) > width else None
        track = Text()
        for occupant, run in groupby([None] * (width - len(cells)) + cells):
            length = len(list(run))
            if occupant is None:
                track.append("·" * length, "faint")
                continue
            joins = "" if holder and holder.request_id == occupant.request_id else "●"
            holder = occupant
            label = Text(f" {self._owners.get(occupant.request_id, occupant.request_class)} ")
            room = length - len(joins)
            if label.cell_len + 3 > room:
                label = Text()
            marks = _MARKS[occupant.phase] * (room - label.cell_len)
            track.append(joins + marks[:2] + label.plain + marks[2:], occupant.request_class)
        return track


def timeline_caption(slots: int, shown: int) -> str:
    return LEGEND if shown >= slots else f"{counted(slots - shown, 'more slot')}: press t · {LEGEND}"
