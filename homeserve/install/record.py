"""`engine.json`, which lies among an engine's libraries and says what they are."""

import hashlib
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel, ValidationError

from homeserve.hardware.build import installed_backends
from homeserve.install.candidate import BINDINGS_VERSION, Engine, Route, engine_name

RECORD_NAME = "engine.json"


class EngineRecord(BaseModel):
    version: Literal[1] = 1
    bindings: str = BINDINGS_VERSION
    engine: Engine
    automatic: bool = False
    """Whether homeserve chose the kind of engine, and so may choose again."""
    route: Route
    title: str
    cmake_args: str = ""
    portable: bool = False
    files: dict[str, str] = {}
    """Each library's SHA-256."""

    def write(self, folder: Path) -> None:
        (partial := folder / f"{RECORD_NAME}.part").write_text(self.model_dump_json(indent=2))
        partial.replace(folder / RECORD_NAME)

    def damage(self, folder: Path) -> str | None:
        """Describe a library that is missing, changed or for other bindings. None if there is none."""
        if self.bindings != BINDINGS_VERSION:
            return f"It is for llama-cpp-python {self.bindings}, not {BINDINGS_VERSION}."
        found = digest_libraries(folder) if self.files else {}
        changed = next((name for name, digest in self.files.items() if found.get(name) != digest), None)
        return changed and f"{changed} {'has changed' if changed in found else 'is missing'}."


def read_record(folder: Path) -> EngineRecord | None:
    """Read an engine's record, or infer one if homeserve did not install it. None if there is no engine."""
    try:
        return EngineRecord.model_validate_json((folder / RECORD_NAME).read_bytes())
    except (OSError, ValidationError):
        if not (folder / "libllama.so").exists():
            return None
    backends = installed_backends(folder)
    engine: Engine = next((name for name in get_args(Engine) if name in backends), "cpu")
    title = f"a {engine_name(engine)} build that homeserve did not install"
    return EngineRecord(engine=engine, automatic=engine == "cpu", route="other", title=title)


def digest_libraries(folder: Path) -> dict[str, str]:
    digests = {}
    for path in sorted(folder.glob("lib*")):
        if path.is_symlink():
            digests[path.name] = f"link to {path.readlink()}"
        else:
            with path.open("rb") as library:
                digests[path.name] = hashlib.file_digest(library, "sha256").hexdigest()
    return digests
