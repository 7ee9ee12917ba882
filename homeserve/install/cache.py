"""The user's cache of downloaded and compiled engines, and of the downloads that failed their check."""

import datetime
import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import platformdirs
from pydantic import BaseModel, ValidationError

from homeserve.hardware.drivers import driver_variables, mesa_version
from homeserve.install.box import Box
from homeserve.install.candidate import Candidate, InstallRequest
from homeserve.install.installed import EngineRecord, digest_libraries, read_record
from homeserve.install.system import UnavailableError, describe_cpu
from homeserve.llama.pins import BINDINGS_VERSION


class Failure(BaseModel):
    version: Literal[1] = 1
    box: str
    """A digest of the hardware and drivers. The failure is forgotten when they change."""
    date: datetime.date
    problem: str


def cache_folder() -> Path:
    return platformdirs.user_cache_path("homeserve") / "engines" / BINDINGS_VERSION


@dataclass(frozen=True, slots=True)
class Entry:
    """The cache folder of one candidate engine."""

    candidate: Candidate
    request: InstallRequest
    box: Box

    @property
    def folder(self) -> Path:
        return cache_folder() / self.candidate.name

    @property
    def libraries(self) -> Path:
        return self.folder / "lib"

    def fill(self) -> EngineRecord:
        """Download or compile the libraries unless they are cached. The caller has locked `folder`."""
        record = read_record(self.libraries)
        if record and record.files and not record.damage(self.libraries):
            return record
        if not self.request.retry and (failure := self._failure()):
            raise UnavailableError(
                f"It failed here on {failure.date}: {failure.problem} (--retry tries it again.)"
            )
        partial, work = self.folder / "lib.part", self.folder / "work"
        for stale in (self.libraries, partial):
            shutil.rmtree(stale, ignore_errors=True)
        partial.mkdir()
        work.mkdir(exist_ok=True)
        self.candidate.obtain(partial, work)
        record = EngineRecord(
            engine=self.candidate.engine,
            route=self.candidate.route,
            title=self.candidate.title,
            files=digest_libraries(partial),
        )
        record.write(partial)
        partial.rename(self.libraries)
        shutil.rmtree(work)
        (self.folder / "failure.json").unlink(missing_ok=True)
        return record

    def reject(self, problem: str) -> None:
        """Delete a download that failed its check, and record why. A costly compiled build is kept."""
        if self.candidate.route != "compiled":
            failure = Failure(box=self._box_digest(), date=datetime.date.today(), problem=problem)
            (self.folder / "failure.json").write_text(failure.model_dump_json(indent=2))
            shutil.rmtree(self.libraries)

    def _failure(self) -> Failure | None:
        try:
            failure = Failure.model_validate_json((self.folder / "failure.json").read_bytes())
        except (OSError, ValidationError):
            return None
        return failure if failure.box == self._box_digest() else None

    def _box_digest(self) -> str:
        cards = [(card.name, card.problem) for card in self.box.cards(self.candidate.engine)]
        drivers = (self.box.cuda, self.box.glibc, mesa_version(), os.uname().release, driver_variables())
        return hashlib.sha256(repr((describe_cpu(), cards, drivers)).encode()).hexdigest()[:16]
