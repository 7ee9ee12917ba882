"""A short report to paste into a bug, and a file of details. Neither names the box or its user."""

import contextlib
import getpass
import re
import socket
import textwrap
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from homeserve.tuning.report.tables import Table
from homeserve.values.errors import HomeserveError
from homeserve.values.text import counted, format_duration, inert

Outcome = Literal["not run", "cut short", "timed out", "failed", "passed"]

_QUOTED_LINES = 200
_FIRST_PROBLEMS, _PROBLEM_CHARACTERS = 2, 220


@dataclass(frozen=True, slots=True)
class Quote:
    """What another program wrote. Anything that may hold a path or a name belongs in one."""

    title: str
    text: str


@dataclass(slots=True)
class Section:
    """A part fills it as it goes, so whatever was measured before a failure stays."""

    name: str
    title: str
    outcome: Outcome = "not run"
    elapsed_s: float = 0.0
    summary: list[str] = field(default_factory=list)
    """Its few lines in the short report: figures, and never a path or a name."""
    problems: list[str] = field(default_factory=list)
    blocks: list[str | Table | Quote] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """From its daemons' logs."""

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """An error in the block becomes a problem, and what follows the block goes on."""
        try:
            yield
        except* HomeserveError as errors:
            self.problems += map(str, errors.exceptions)
        except* Exception as errors:
            self.problems += ("".join(traceback.format_exception(error)) for error in errors.exceptions)

    def table(self, title: str, *columns: str) -> list[Sequence[str]]:
        """Return its rows, to add to."""
        rows: list[Sequence[str]] = []
        self.blocks.append(Table(title, columns, rows))
        return rows

    def quote(self, title: str, text: str) -> None:
        if text.strip():
            self.blocks.append(Quote(title, text.strip()))


@dataclass(frozen=True, slots=True)
class Report:
    path: Path
    sections: Sequence[Section]
    folders: Mapping[str, Path]
    """Each is written as its key."""

    @property
    def passed(self) -> bool:
        return all(section.outcome == "passed" for section in self.sections)

    @property
    def details_path(self) -> Path:
        return self.path.parent / f"{self.path.stem}-details{self.path.suffix}"

    def write(self) -> None:
        self.path.write_text("\n".join(map(inert, self._short_lines())) + "\n", encoding="utf-8")
        self.details_path.write_text("\n\n".join(self._paragraphs()) + "\n", encoding="utf-8")

    def _short_lines(self) -> Iterator[str]:
        """Fenced, so that it reads the same in a terminal and in an issue."""
        yield "```text"
        yield f"homeserve GPU check: {'every part passed' if self.passed else 'NOT every part passed'}"
        for section in self.sections:
            yield f"{section.name}: {section.outcome} ({format_duration(section.elapsed_s)})"
            yield from (f"  {line}" for line in section.summary)
            problems, warnings = list(dict.fromkeys(section.problems)), list(dict.fromkeys(section.warnings))
            for number, problem in enumerate(problems[:_FIRST_PROBLEMS], 1):
                yield f"  problem {number} of {len(problems)}: {self._one_line(problem)}"
            if warnings:
                first = next((line for line in warnings if line.startswith("error: ")), warnings[0])
                yield f"  log, 1 of {counted(len(warnings), 'line')}: {self._one_line(first)}"
        yield "```"

    def _one_line(self, text: str) -> str:
        """Its first and last lines, since a traceback ends with its cause."""
        first, *rest = _anonymous(text, self.folders).strip().split("\n")
        return textwrap.shorten(" … ".join([first, *rest[-1:]]), _PROBLEM_CHARACTERS, placeholder=" …")

    def _paragraphs(self) -> Iterator[str]:
        yield "# homeserve GPU check, in detail"
        yield "Every part passed." if self.passed else "**Not every part passed.**"
        rows = [[each.name, each.outcome, format_duration(each.elapsed_s)] for each in self.sections]
        yield _table(["part", "outcome", "took"], rows)
        for section in self.sections:
            if section.outcome != "not run":
                yield f"## {section.title}: {section.outcome}"
                problems = Quote("Problems", "\n".join(dict.fromkeys(section.problems)))
                logged = Quote("The daemons' warnings", "\n".join(dict.fromkeys(section.warnings)))
                for block in (problems, *section.blocks, logged):
                    yield from _draw(block, self.folders)


def _draw(block: str | Table | Quote, folders: Mapping[str, Path]) -> Iterator[str]:
    match block:
        case str():
            yield block
        case Table(title, columns, rows) if rows:
            yield f"{title}:"
            yield _table(columns, rows)
        case Quote(title, text) if text:
            lines, half = _anonymous(text, folders).splitlines(), _QUOTED_LINES // 2
            if len(lines) > _QUOTED_LINES:
                lines[half:-half] = [f"[{len(lines) - _QUOTED_LINES} lines left out]"]
            yield f"{title}:"
            yield "\n".join(f"    {inert(line)}".rstrip() for line in lines)


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(inert(cell).replace('|', '/') for cell in line)} |" for line in lines)


def _anonymous(text: str, folders: Mapping[str, Path]) -> str:
    """Only for quotes: a box called `homeserve` or `gpu` would blank out the report's own words."""
    for name, folder in sorted(folders.items(), key=lambda item: -len(str(item[1]))):
        if folder.name:  # a container's home may be /
            text = re.sub(rf"{re.escape(str(folder))}(?![\w-])", name, text)
    host = socket.gethostname()
    names = {host: "HOST", host.partition(".")[0]: "HOST"}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "USER"
    for name in filter(None, names):
        text = re.sub(rf"\b{re.escape(name)}\b", names[name], text)
    return re.sub(r"GPU-[0-9a-f-]{8,}", "GPU-UUID", text)
