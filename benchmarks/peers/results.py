"""The results file: one JSON line for each run, written as soon as it ends."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from homeserve.config.files import write_atomically
from homeserve.loadgen.sample import Sample
from homeserve.values.errors import HomeserveError


class Setup(BaseModel):
    """Runs are compared only within one setup."""

    model_config = ConfigDict(frozen=True)

    model: str
    threads: int
    scale: float = 1.0
    """The share of their lengths, or of their texts, at which the scenarios that can shrink were played."""


class Case(BaseModel):
    """What was run. Only `household` has a rung, and names llama-server's batch size."""

    model_config = ConfigDict(frozen=True)

    setup: Setup
    scenario: str
    server: str
    slots: int = 4
    number: int = 1
    batch_tokens: int | None = None
    rung: int | None = None
    draft_flags: str = ""
    """llama-server's speculation setting."""

    def at(self, rung: int | None) -> Self:
        return self.model_copy(update={"rung": rung})


class Run(BaseModel):
    version: Literal[1] = 1
    case: Case
    figures: dict[str, float]
    problem: str = ""
    """Why it has no figures."""
    replaced: bool = False
    started: str
    duration_s: float
    client_cpu_s: float
    samples: list[Sample]
    """The requests that had ended when the figures were known."""
    replies: list[str] = []
    """Their text, where replies end by themselves."""


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        lines = path.read_bytes().splitlines() if path.exists() else []
        self._runs = [self._parse(line, number) for number, line in enumerate(lines, 1) if line.strip()]

    def _parse(self, line: bytes, number: int) -> Run:
        try:
            return Run.model_validate_json(line)
        except ValidationError:
            raise HomeserveError(
                f"{self.path}:{number} is not a run. Delete the line, or name another file with --results."
            ) from None

    @property
    def runs(self) -> list[Run]:
        return [run for run in self._runs if not run.replaced]

    def has(self, case: Case) -> bool:
        return any(run.case == case for run in self.runs)

    def add(self, run: Run) -> None:
        self._runs.append(run)
        self._save()

    def retire(self, chosen: Callable[[Case], bool]) -> None:
        """They stay in the file, marked, so that a second attempt cannot hide the first."""
        for run in self._runs:
            run.replaced |= chosen(run.case)
        self._save()

    def _save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, "".join(f"{run.model_dump_json()}\n" for run in self._runs).encode())
